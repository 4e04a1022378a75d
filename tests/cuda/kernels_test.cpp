// The CUDA kernels must give the bits of the CPU's, which have tests against plain formulas.
#include "kernels/cuda/kernels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "device/cuda/cuda_stream.hpp"
#include "device/device.hpp"
#include "kernels/cpu/kernels.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

constexpr std::array kFloatTypes{DType::float32, DType::float16, DType::bfloat16};

// A GPU and a stream, in a process of their own.
struct Bench {
  std::shared_ptr<Device> device = open_device({.kind = DeviceKind::cuda, .threads = 1});
  std::unique_ptr<Stream> stream = device->create_stream("test");

  void finish() const {
    const auto end = device->create_event();
    stream->record(*end);
    ASSERT_TRUE(end->wait_for(deadline()));
  }
};

void on_gpu(const std::function<void(Bench&)>& body) {
  Process([&] {
    Bench bench;
    body(bench);
  }).finish();
}

// The same random values on the CPU and on the GPU.
class Twin {
 public:
  Twin(Bench& bench, DType type, std::size_t count, float low = -4)
      : bench_(bench),
        width_(size_of(type)),
        host_(count * width_),
        device_(bench.device->allocate(host_.size(), Tier::device)) {
    static std::mt19937 random;
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(low, 4)(random);
    cpu::convert({values.data(), DType::float32, host_.data(), type, count});
    upload();
  }

  void upload() {
    bench_.device->copy(host_.data(), device_.data(), host_.size(), *bench_.stream);
    bench_.finish();
  }

  template <class T = void>
  T* at(bool on_device, std::size_t index) {
    return reinterpret_cast<T*>((on_device ? device_.data() : host_.data()) + index * width_);
  }

  // Compares all of it, so that a write beside the target shows too.
  testing::AssertionResult agrees() {
    std::vector<std::byte> got(host_.size());
    bench_.device->copy(device_.data(), got.data(), got.size(), *bench_.stream);
    bench_.finish();
    if (std::memcmp(got.data(), host_.data(), got.size()) == 0) return testing::AssertionSuccess();
    const auto first = std::ranges::mismatch(got, host_).in1 - got.begin();
    return testing::AssertionFailure() << "element " << first / width_ << " differs";
  }

 private:
  Bench& bench_;
  std::size_t width_;
  std::vector<std::byte> host_;
  Buffer device_;
};

TEST(CudaKernels, ConversionsMatchTheCpuAtAnyLengthAndAlignment) {
  on_gpu([](Bench& bench) {
    for (const DType from : kFloatTypes) {
      for (const DType to : kFloatTypes) {
        Twin source(bench, from, 8300);
        Twin target(bench, to, 8300);
        int turn = 0;
        for (const std::size_t count : {0, 1, 7, 1027, 4096, 8203}) {
          for (const auto& [skip_source, skip_target] :
               {std::pair{0, 0}, {8, 16}, {1, 0}, {4, 3}}) {
            ++turn;
            const auto work = [&, in = skip_source, out = skip_target](bool on_device) {
              return Conversion{.source = source.at(on_device, in),
                                .source_type = from,
                                .destination = target.at(on_device, out),
                                .destination_type = to,
                                .count = count,
                                .add = to == DType::float32 && turn % 3 != 0,
                                .divisor = turn % 5 < 2 ? 3.0F : 1.0F};
            };
            cpu::convert(work(false));
            bench.device->convert(work(true), *bench.stream);
            ASSERT_TRUE(target.agrees()) << name_of(from) << " to " << name_of(to) << ", " << turn;
          }
        }
      }
    }
  });
}

TEST(CudaKernels, ManyConversionsOfMixedTypesInOneCallMatchTheCpu) {
  on_gpu([](Bench& bench) {
    constexpr std::size_t kElements = 40000;
    const auto arrays = [&] {
      return std::array{Twin(bench, kFloatTypes[0], kElements),
                        Twin(bench, kFloatTypes[1], kElements),
                        Twin(bench, kFloatTypes[2], kElements)};
    };
    auto sources = arrays();
    auto targets = arrays();
    const auto works = [&](bool on_device) {
      std::vector<Conversion> all;
      for (std::size_t i = 0, at = 0; i < cuda::kConversionsPerLaunch + 40; ++i) {
        const std::size_t from = i % 3;
        const std::size_t to = i / 3 % 3;
        all.push_back({.source = sources[from].at(on_device, at),
                       .source_type = kFloatTypes[from],
                       .destination = targets[to].at(on_device, at),
                       .destination_type = kFloatTypes[to],
                       .count = i % 50 == 4 ? 8195 : i % 37,
                       .add = to == 0 && i % 2 == 0,
                       .divisor = i % 5 == 0 ? 3.0F : 1.0F});
        at = round_up(at + all.back().count + 1, i % 11 == 10 ? 1 : 8);
      }
      return all;
    };
    for (const Conversion& work : works(false)) cpu::convert(work);
    bench.device->convert_all(works(true), *bench.stream);
    for (Twin& target : targets) EXPECT_TRUE(target.agrees());
  });
}

TEST(CudaKernels, AConversionToTheSameTypeKeepsEveryBitPattern) {
  on_gpu([](Bench& bench) {
    constexpr std::size_t kCount = 1 << 16;
    for (const DType type : {DType::float16, DType::bfloat16}) {
      Twin source(bench, type, kCount);
      Twin target(bench, type, kCount);
      std::iota(source.at<std::uint16_t>(false, 0), source.at<std::uint16_t>(false, kCount), 0);
      source.upload();
      cpu::convert({source.at(false, 0), type, target.at(false, 0), type, kCount});
      bench.device->convert({source.at(true, 0), type, target.at(true, 0), type, kCount},
                            *bench.stream);
      EXPECT_EQ(std::memcmp(source.at(false, 0), target.at(false, 0), 2 * kCount), 0);
      EXPECT_TRUE(target.agrees()) << name_of(type);
    }
  });
}

TEST(CudaKernels, AConvertingCopyWorksBetweenDevicePinnedAndPageableMemory) {
  on_gpu([](Bench& bench) {
    Device& device = *bench.device;
    constexpr std::size_t kMost = 530001;  // More than the workspace holds as fp32.
    constexpr std::size_t kBytes = 4 * kMost + 8;
    const Buffer on_device = device.allocate(2 * kBytes, Tier::device);
    const Buffer pinned = device.allocate(2 * kBytes, Tier::host);
    std::vector<std::byte> pageable(2 * kBytes);
    const std::array places{on_device.data(), on_device.data() + 1, pinned.data(), pageable.data()};
    for (const auto& [from, to] :
         {std::pair{DType::float32, DType::bfloat16}, {DType::float16, DType::float32}}) {
      Twin values(bench, from, kMost);
      for (std::size_t turn = 0; turn < places.size() * places.size(); ++turn) {
        const std::size_t count = turn == 3 || turn == 12 || turn == 14 ? kMost : 1001;
        std::byte* source = places[turn / places.size()];
        std::byte* destination = places[turn % places.size()] + kBytes;
        std::vector<std::byte> expected(count * size_of(to) + 4, std::byte{7});
        std::vector<std::byte> got = expected;
        cpu::convert({values.at(false, 0), from, expected.data(), to, count});
        device.copy(got.data(), destination, got.size(), *bench.stream);
        device.copy(values.at(false, 0), source, count * size_of(from), *bench.stream);
        bench.finish();
        device.copy_converting({source, from, destination, to, count}, *bench.stream);
        bench.finish();
        device.copy(destination, got.data(), got.size(), *bench.stream);
        bench.finish();
        ASSERT_TRUE(got == expected) << name_of(from) << ", " << turn;
      }
    }
  });
}

TEST(CudaKernels, SumsOfPiecesMatchTheCpuForAnyRankOfAnyNumber) {
  on_gpu([](Bench& bench) {
    constexpr std::size_t kStride = 5600;
    for (const auto& [rank, size] : {std::pair{0, 1}, {1, 2}, {0, 3}, {4, 5}, {3, 8}, {6, 9}}) {
      const DType type = size % 3 == 0 ? DType::float16 : DType::bfloat16;
      Twin own(bench, type, kStride);
      Twin peers(bench, type, size * kStride);
      Twin target(bench, DType::float32, kStride);
      // A sum of negative zeros is one too.
      *own.at<std::uint16_t>(false, 0) = 0x8000;
      for (int i = 0; i < size; ++i) *peers.at<std::uint16_t>(false, i * kStride) = 0x8000;
      own.upload();
      peers.upload();
      std::vector<cuda::PieceSum> sums;
      for (std::size_t i = 0, at = 0; i < cuda::kSumsPerLaunch + 9; ++i) {
        const std::size_t count = i == 0 ? 4099 : i % 23;
        const bool add = i % 2 == 1;
        const bool average = i % 3 != 1;
        std::vector<const void*> pieces(size - 1);
        for (int k = 0; k < size - 1; ++k) pieces[k] = peers.at(false, k * kStride + at);
        pieces.insert(pieces.begin() + rank, own.at(false, at));
        cpu::reduce({pieces, type, target.at(false, at), DType::float32, count,
                     average ? ReduceOp::avg : ReduceOp::sum, add});
        sums.push_back({own.at<std::uint16_t>(true, at), peers.at<std::uint16_t>(true, at), kStride,
                        type, target.at<float>(true, at), count, add,
                        average ? static_cast<float>(size) : 1});
        at = round_up(at + count + 1, i % 5 == 4 ? 1 : 4);
      }
      ASSERT_EQ(cuda::sum_pieces(sums, rank, size, cuda::CudaStream::native(*bench.stream)),
                cudaSuccess);
      EXPECT_TRUE(target.agrees()) << "rank " << rank << " of " << size;
    }
  });
}

TEST(CudaKernels, RefiningMatchesTheCpu) {
  on_gpu([](Bench& bench) {
    for (const DType type : {DType::float16, DType::bfloat16}) {
      for (const std::size_t skip : {0, 3}) {
        Twin master(bench, DType::float32, 8300);
        Twin weights(bench, type, 8300);
        cpu::convert({master.at(false, 0), DType::float32, weights.at(false, 0), type, 4099});
        weights.upload();
        const auto work = [&](bool on_device) {
          return refinement(weights.at(on_device, skip), type, master.at<float>(on_device, skip),
                            8203);
        };
        cpu::convert(work(false));
        bench.device->convert(work(true), *bench.stream);
        ASSERT_TRUE(master.agrees()) << name_of(type);
      }
    }
  });
}

TEST(CudaKernels, AFingerprintChangesWithAnyByteAndWithTheOrder) {
  on_gpu([](Bench& bench) {
    Twin values(bench, DType::float32, 8000);
    const auto* bytes = values.at<const std::byte>(true, 0);
    // More spans than one launch takes, aligned or not, and one of several tiles.
    std::vector<ByteSpan> spans{{bytes + 20000, 9003}};
    for (std::size_t i = 0; i < 600; ++i) spans.push_back({bytes + 33 * i, 33});
    const auto fingerprint = [&] {
      std::uint64_t result = 0;
      bench.device->fingerprint(spans, &result, *bench.stream);
      bench.finish();
      return result;
    };
    const std::uint64_t first = fingerprint();
    for (const std::size_t at : {0, 9, 32, 40, 19799, 19800, 20015, 25000, 29002, 29003}) {
      std::byte& changed = values.at<std::byte>(false, 0)[at];
      changed ^= std::byte{0x80};
      values.upload();
      EXPECT_EQ(fingerprint() == first, at == 19800 || at == 29003) << at;
      changed ^= std::byte{0x80};
    }
    values.upload();
    std::swap(spans[2], spans[18]);
    EXPECT_NE(fingerprint(), first);
  });
}

TEST(CudaKernels, EverySixteenBitValueAndEveryTieRoundsAsOnTheCpu) {
  on_gpu([](Bench& bench) {
    for (const DType type : {DType::float16, DType::bfloat16}) {
      // The bits of a NaN are the hardware's own choice.
      const std::size_t count = type == DType::float16 ? 0x7C01 : 0x7F81;
      Twin narrow(bench, type, count);
      Twin wide(bench, DType::float32, count);
      const auto convert = [&](Twin& from, DType from_type, Twin& to, DType to_type) {
        cpu::convert({from.at(false, 0), from_type, to.at(false, 0), to_type, count});
        bench.device->convert({from.at(true, 0), from_type, to.at(true, 0), to_type, count},
                              *bench.stream);
        EXPECT_TRUE(to.agrees()) << name_of(from_type) << " to " << name_of(to_type);
      };
      for (std::size_t i = 0; i < count; ++i) *narrow.at<std::uint16_t>(false, i) = i;
      narrow.upload();
      convert(narrow, type, wide, DType::float32);
      auto* values = wide.at<float>(false, 0);
      for (std::size_t i = 0; i + 1 < count; ++i) values[i] = -values[i] / 2 - values[i + 1] / 2;
      wide.upload();
      convert(wide, DType::float32, narrow, type);
    }
  });
}

double sum_of_squares(Bench& bench, std::span<const FloatSpan> spans) {
  const Buffer result = bench.device->allocate(sizeof(double), Tier::host);
  bench.device->sum_squares(spans, reinterpret_cast<double*>(result.data()), *bench.stream);
  bench.finish();
  return *reinterpret_cast<double*>(result.data());
}

TEST(CudaKernels, TheNormCoversEverySpanAndIsFiniteOnlyIfEveryElementIs) {
  on_gpu([](Bench& bench) {
    EXPECT_EQ(sum_of_squares(bench, {}), 0);
    Twin values(bench, DType::float32, 30000);
    std::vector<FloatSpan> spans;
    long double expected = 0;
    std::size_t begin = 0;
    for (std::size_t i = 0; i < 1300; ++i) {  // More than one launch takes.
      const std::size_t count = i == 0 ? 9001 : i % 11;
      spans.push_back({values.at<float>(true, begin), count});
      for (const long double value : std::span(values.at<float>(false, begin), count)) {
        expected += value * value;
      }
      begin += count + 1;
    }
    EXPECT_NEAR(sum_of_squares(bench, spans), expected, expected * 1e-13);

    for (const float odd : {3e38F, INFINITY, NAN}) {
      *values.at<float>(false, 9000) = odd;
      values.upload();
      EXPECT_EQ(std::isfinite(sum_of_squares(bench, std::span(spans).first(9))),
                std::isfinite(odd));
    }
  });
}

// Whole numbers make the sum exact, so a partial sum that is lost or read early shows.
TEST(CudaKernels, TheNormsTreeTakesEveryPartialSumAtAnyDepth) {
  on_gpu([](Bench& bench) {
    std::vector<float> values(70 * 4096 + 5);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
    const Buffer memory = bench.device->allocate(4 * values.size(), Tier::device);
    bench.device->copy(values.data(), memory.data(), memory.size(), *bench.stream);
    const auto* data = reinterpret_cast<const float*>(memory.data());
    for (const std::size_t count : {values.size(), values.size() / 4, 300UL, values.size() - 1}) {
      const FloatSpan span{data, count};
      EXPECT_EQ(sum_of_squares(bench, {&span, 1}),
                std::inner_product(values.data(), values.data() + count, values.data(), 0.0));
    }
    // Each span is a tile, and these are more tiles than the grid has blocks.
    const std::vector<FloatSpan> spans(1020, {data, 251});
    EXPECT_EQ(sum_of_squares(bench, spans), 1020.0 * (250 * 251 * 501 / 6.0));
  });
}

TEST(CudaKernels, NormsOnTwoStreamsDoNotShareTheirPartialSums) {
  on_gpu([](Bench& bench) {
    Twin values(bench, DType::float32, 2);
    const Buffer memory = bench.device->allocate(2 * sizeof(double), Tier::host);
    auto* results = reinterpret_cast<double*>(memory.data());
    for (const auto other = bench.device->create_stream("other"); const int i : {0, 1}) {
      const FloatSpan span{values.at<float>(true, i), 1};
      bench.device->sum_squares({&span, 1}, results + i, i == 0 ? *bench.stream : *other);
    }
    bench.finish();
    for (const int i : {0, 1}) EXPECT_EQ(results[i], std::pow(*values.at<float>(false, i), 2.0));
  });
}

UpdateCoefficients coefficients_of(std::size_t i, bool adam) {
  return {.rule = adam ? UpdateRule::adam : UpdateRule::sgd,
          .gradient_scale = 0.7F,
          .coupled_decay = i % 4 == 0 ? 0.1F : 0,
          .step_size = 1e-3F * static_cast<float>(i + 1),
          .decay_factor = 0.99F,
          .one_minus_beta1 = 0.1F,
          .beta2 = 0.999F,
          .one_minus_beta2 = 0.001F,
          .inverse_sqrt_bias2 = 3.3F,
          .eps = 1e-8F,
          .momentum = 0.9F,
          .one_minus_dampening = 0.8F,
          .nesterov = i % 2 == 0};
}

TEST(CudaKernels, OneUpdateOverManySegmentsMatchesTheCpu) {
  on_gpu([](Bench& bench) {
    constexpr std::size_t kElements = 80000;
    Twin weight(bench, DType::float32, kElements);
    Twin gradient(bench, DType::float32, kElements);
    Twin moment1(bench, DType::float32, kElements);
    Twin moment2(bench, DType::float32, kElements, 0);
    Twin rounded(bench, DType::bfloat16, kElements + 1);
    const auto segments = [&](bool on_device) {
      std::vector<UpdateSegment> all;
      std::size_t at = 0;
      for (std::size_t i = 0; i < cuda::kSegmentsPerLaunch + 60; ++i) {
        const bool adam = i % 5 < 3;
        all.push_back(
            {.weight = weight.at<float>(on_device, at),
             .gradient = gradient.at<float>(on_device, at),
             .moment1 = i % 5 < 4 ? moment1.at<float>(on_device, at) : nullptr,
             .moment2 = adam ? moment2.at<float>(on_device, at) : nullptr,
             .rounded = i % 3 != 0 ? rounded.at(on_device, at + (i % 7 == 6 ? 1 : 0)) : nullptr,
             .rounded_type = i % 2 == 0 ? DType::float16 : DType::bfloat16,
             .count = i < 6 ? 8195 + i : i % 37,
             .coefficients = coefficients_of(i, adam)});
        at = round_up(at + all.back().count + 1, i % 11 == 10 ? 1 : 8);
      }
      return all;
    };
    for (const UpdateSegment& segment : segments(false)) cpu::update(segment);
    bench.device->update(segments(true), *bench.stream);
    for (Twin* array : {&weight, &gradient, &moment1, &moment2, &rounded}) {
      EXPECT_TRUE(array->agrees());
    }
  });
}

TEST(LargeCudaKernels, APassIsRightOnBothSidesOfTwoToTheThirtyOne) {
  on_gpu([](Bench& bench) {
    constexpr std::size_t kCount = (std::size_t{1} << 31) + 8;
    if (bench.device->available_bytes(Tier::device) < 3 * kCount) GTEST_SKIP() << "it needs 6 GiB";
    const Buffer memory = bench.device->allocate(2 * kCount, Tier::device);
    std::byte* edge = memory.data() + 2 * (kCount - 16);
    std::vector<std::uint16_t> values(16, 0x4000);  // 2 in bfloat16.
    bench.device->copy(values.data(), edge, 32, *bench.stream);
    bench.device->convert(
        {memory.data(), DType::bfloat16, memory.data(), DType::bfloat16, kCount - 1, false, 2},
        *bench.stream);
    bench.device->copy(edge, values.data(), 32, *bench.stream);
    bench.finish();
    for (std::size_t i = 0; i < 16; ++i) EXPECT_EQ(values[i], i < 15 ? 0x3F80 : 0x4000) << i;
  });
}

}  // namespace
}  // namespace sw::test
