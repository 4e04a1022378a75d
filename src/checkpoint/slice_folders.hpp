// Where the slices of a tensor-parallel model are saved, and which of their saves belong together.
#pragma once

#include "checkpoint/commit.hpp"
#include "checkpoint/reader.hpp"
#include "shard/slices.hpp"

namespace sw::checkpoint {

// The folder of this slice's checkpoint; for a whole model, `folder` itself.
std::string own_folder(const std::string& folder, const Slices& slices);

// Collective over the slices. Takes the folder for a save, whose `manifest` learns who writes it.
// Only rank 0 of `comm` gets a transaction. `loaded` is the checkpoint that the saver last loaded.
std::unique_ptr<Transaction> begin_save(const std::string& folder, const Communicator& comm,
                                        const Slices& slices, const std::string& loaded,
                                        Manifest& manifest, const Label& label);

// Collective over the slices. Opens this slice's part of the last save that all have committed.
Reader open_last_save(const std::string& folder, const Slices& slices, const Label& label);

}  // namespace sw::checkpoint
