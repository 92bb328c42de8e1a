#include "dense.h"

#include <algorithm>

namespace tightfit {
namespace {

constexpr size_t kPiece = size_t{4} << 20;

size_t room_for(const Extent& extent) {
    return round_up(extent.offset % kSector + extent.bytes, kSector);
}

size_t room_for(const std::vector<Extent>& extents) {
    size_t bytes = 0;
    for (const Extent& extent : extents) bytes += room_for(extent);
    return std::max(bytes, kSector);
}

}  // namespace

DenseWeights::DenseWeights(const std::vector<Extent>& extents, int readers, Counters& counters)
    : counters_(counters), pool_(room_for(extents)), readers_(readers) {
    std::byte* next = pool_.data();
    for (const Extent& extent : extents) {
        const size_t lead = extent.offset % kSector;
        Copy& copy = copies_[extent.name] = {extent.file, next + lead, extent.bytes, {}};
        for (size_t done = 0; done < lead + extent.bytes; done += kPiece) {
            const uint64_t offset = extent.offset - lead + done;
            const size_t bytes = std::min(kPiece, lead + extent.bytes - done);
            copy.reads.push_back(
                std::make_shared<Read>([file = extent.file, offset, bytes, to = next + done] {
                    file->read(offset, bytes, to);
                }));
            readers_->submit(copy.reads.back(), Readers::kNeeded);
        }
        next += room_for(extent);
    }
}

std::byte* DenseWeights::find(const File& file, std::string_view name, size_t bytes) {
    const auto found = copies_.find(name);
    if (found == copies_.end() || found->second.file != &file || found->second.bytes != bytes)
        return nullptr;
    for (const std::shared_ptr<Read>& read : found->second.reads) {
        if (!read->wait().empty()) return nullptr;
    }
    return found->second.data;
}

void DenseWeights::settle() {
    for (const auto& [name, copy] : copies_) {
        if (find(*copy.file, name, copy.bytes)) counters_.dense_bytes += copy.bytes;
    }
    readers_.reset();
    counters_.dense_locked = pool_.lock();
}

}  // namespace tightfit
