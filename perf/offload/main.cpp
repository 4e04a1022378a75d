#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>

#include "kernels/cpu/kernels.hpp"
#include "perf/offload/measure.hpp"

int main(int argc, char** argv) try {
  using sw::perf::ok;
  const std::map<std::string, void (*)(const sw::perf::Bench&)> printers{
      {"update", sw::perf::print_update},
      {"staging", sw::perf::print_staging},
      {"ratios", sw::perf::print_ratios},
      {"scaling", sw::perf::print_scaling},
      {"disk", sw::perf::print_disk}};
  sw::perf::Bench bench;
  std::vector<std::string> tables{"update", "staging", "ratios", "scaling"};
  std::string device = "host";
  auto elements = static_cast<double>(bench.elements);
  sw_comm_config config;
  ok(sw_comm_config_init(&config, sizeof config));

  CLI::App app("Times offloaded steps, the CPU's update and the staging pipeline, on one rank.");
  app.option_defaults()->always_capture_default()->delimiter(',');
  app.add_option("--device", device, "The back end")->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--elements", elements, "Parameters; the tables take up to 45 bytes for each")
      ->check(CLI::Range(1e3, 1e12));
  app.add_option("--ratios", bench.ratios, "Offload ratios")->check(CLI::Range(0.0, 1.0));
  app.add_option("--stage", bench.stage, "The ZeRO stage")->check(CLI::Range(1, 3));
  app.add_option("--threads", config.threads, "CPU threads; -1 for every core");
  app.add_option("--rounds", bench.rounds, "Timings per median")->check(CLI::Range(1, 10000));
  app.add_option("--disk-path", bench.disk_path, "The folder for the table \"disk\"")
      ->check(CLI::ExistingDirectory);
  app.add_option("--tables", tables, "What to measure")->check(CLI::IsMember(printers));
  CLI11_PARSE(app, argc, argv);
  sw::require(std::isfinite(elements), "--elements is not a number");
  bench.elements = static_cast<std::size_t>(elements);

  config.rank = 0;
  config.world_size = 1;
  config.device = device == "cuda" ? SW_DEVICE_CUDA : SW_DEVICE_HOST;
  ok(sw_comm_create(&config, &bench.handle));
  const std::unique_ptr<sw_comm, decltype(&sw_comm_destroy)> owner(bench.handle, sw_comm_destroy);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::printf("# device %s, threads %d, vector target %s, medians of %d\n", device.c_str(),
              bench.comm().info().threads, sw::cpu::target_name(), bench.rounds);
  for (const std::string& table : tables) printers.at(table)(bench);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "offload_perf: %s\n", error.what());
  return 1;
}
