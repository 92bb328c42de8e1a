// Tests of the file reader, the cache, the feed and the dense weights. test_native.py builds them
// with sanitizers, and for Windows.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <set>

#include "cache/cache.h"
#include "cache/dense.h"
#include "cache/feed.h"
#include "check.h"
#include "faults.h"

#ifndef _WIN32
#include <sys/mman.h>
#endif

using namespace tightfit;

namespace {

constexpr int kExperts = 16, kReaders = 4;
constexpr size_t kSmall = 5000, kLarge = 3 * kSector;  // with and without a ragged end
constexpr size_t kSmallSlot = 3 * kSector, kLargeSlot = 4 * kSector;
const char* const kPath = "experts.bin";

// A file of stacks that starts and ends off a sector's edge, and a cache over it.
struct Fixture {
    Fixture(size_t pool_bytes, std::vector<size_t> sizes = {kSmall}) {
        contents.resize(96);
        for (size_t size : sizes) {
            stacks.push_back({nullptr, contents.size(), size, kExperts});
            contents.resize(contents.size() + size * kExperts);
        }
        std::mt19937 random(1);
        for (char& byte : contents) byte = static_cast<char>(random());
        write(contents.size());
        file = std::make_unique<File>(kPath);
        for (Stack& stack : stacks) stack.file = file.get();
        cache = std::make_unique<ExpertCache>(stacks, pool_bytes, kReaders, counters);
    }

    void write(size_t size) const {
        std::ofstream(kPath, std::ios::binary).write(contents.data(), static_cast<long>(size));
    }

    bool is_right(ExpertCache::Matrix matrix, const std::byte* data) const {
        const Stack& stack = stacks[matrix / kExperts];
        const char* expected = &contents[stack.offset + matrix % kExperts * stack.matrix_bytes];
        return std::memcmp(data, expected, stack.matrix_bytes) == 0;
    }

    void use(ExpertCache::Matrix matrix, double weight = 1) {
        cache->note_use(matrix, weight);
        CHECK(cache->pin(matrix));
        CHECK(is_right(matrix, cache->wait(matrix)));
        cache->unpin(matrix);
    }

    void await_read(ExpertCache::Matrix matrix) const {
        while (!cache->ready(matrix)) pause_briefly();
    }

    void use_all() {
        for (uint32_t matrix = 0; matrix < stacks.size() * kExperts; ++matrix) use(matrix);
    }

    std::string error_reading(ExpertCache::Matrix matrix) {
        CHECK(cache->pin(matrix));
        std::string error = error_of([&] { cache->wait(matrix); });
        CHECK(error == error_of([&] { cache->wait(matrix); }));
        cache->unpin(matrix);
        return error;
    }

    std::vector<char> contents;
    std::vector<Stack> stacks;
    std::unique_ptr<File> file;
    Counters counters;
    std::unique_ptr<ExpertCache> cache;
};

bool contains(const std::string& text, const char* part) { return text.find(part) != text.npos; }

TEST(a_large_pool_reads_each_matrix_once) {
    Fixture f(kExperts * (kSmallSlot + kLargeSlot), {kSmall, kLarge});
    f.use_all();
    f.use_all();
    CHECK(f.counters.misses == 2 * kExperts && f.counters.hits == 2 * kExperts);
    CHECK(f.counters.buffered_reads == 0 || File(kPath).buffered());
    CHECK(f.counters.evictions == 0 && f.counters.bytes_read == kExperts * (kSmall + kLarge));
}

TEST(one_slot_of_each_size_is_enough) {
    Fixture f(kSmallSlot + kLargeSlot, {kSmall, kLarge, kSmall});
    f.use_all();
    CHECK(f.counters.evictions == 3 * kExperts - 2);
    CHECK(contains(error_of([] {
                       Fixture(kSmallSlot + kLargeSlot - 1, {kSmall, kLarge});
                   }),
                   "at least"));
}

TEST(the_slots_never_exceed_the_pool) {
    for (size_t pool = kSmallSlot + kLargeSlot; pool < 150 * kSector; pool += 7777) {
        Fixture f(pool, {kSmall, kLarge, kSmall});
        f.use_all();
        size_t held = 0;
        for (uint32_t matrix = 0; matrix < 3 * kExperts; ++matrix) {
            if (f.cache->cached(matrix)) held += matrix / kExperts == 1 ? kLargeSlot : kSmallSlot;
        }
        CHECK(held <= pool && held + kSmallSlot + kLargeSlot > pool);
    }
}

TEST(pinned_matrices_are_never_evicted) {
    Fixture f(2 * kSmallSlot);
    CHECK(f.cache->pin(0) && f.cache->pin(0) && f.cache->pin(1));
    CHECK(!f.cache->pin(2) && !f.cache->cached(2));
    f.cache->unpin(0);
    CHECK(!f.cache->pin(2));
    f.cache->unpin(1);
    for (uint32_t matrix = 2; matrix < kExperts; ++matrix) f.use(matrix);
    CHECK(f.is_right(0, f.cache->wait(0)));
}

TEST(a_sweep_does_not_flush_the_hot_set) {
    Fixture f(4 * kSmallSlot);
    for (int token = 0; token < 5; ++token) {
        for (uint32_t matrix : {3u, 4u, 5u}) f.use(matrix);
        f.cache->advance_clock(1);
    }
    f.use_all();
    CHECK(f.cache->cached(3) && f.cache->cached(4) && f.cache->cached(5));
}

TEST(an_old_hot_set_fades) {
    Fixture f(2 * kSmallSlot);
    f.use(0, 100);
    f.cache->advance_clock(10 * ExpertCache::kHalfLife);
    f.use(1);
    f.use(2);
    CHECK(!f.cache->cached(0) && f.cache->cached(1));
}

TEST(a_use_of_no_weight_changes_no_rank) {
    Fixture f(3 * kSmallSlot);
    for (uint32_t matrix = 0; matrix < kExperts; ++matrix) f.cache->note_use(matrix, 0);
    f.use(0, 100);
    f.use(1, 50);
    for (uint32_t matrix = 2; matrix < kExperts; ++matrix) f.use(matrix, matrix % 2);
    CHECK(f.cache->rank(0) > f.cache->rank(1) && f.cache->rank(1) > f.cache->rank(2));
    CHECK(f.cache->cached(0) && f.cache->cached(1));
}

TEST(reads_run_in_parallel) {
    Fixture f(4 * kSmallSlot);
    fault = Fault::slow;
    for (uint32_t matrix = 0; matrix < 4; ++matrix) CHECK(f.cache->pin(matrix));
    for (uint32_t matrix = 0; matrix < 4; ++matrix)
        CHECK(f.is_right(matrix, f.cache->wait(matrix)));
    CHECK(most_reads_at_once > 1);
}

TEST(falls_back_where_direct_open_is_refused) {
    fault = Fault::refuse_direct_open;
    Fixture f(kSmallSlot);
    f.use_all();
    CHECK(f.counters.buffered_reads == kExperts);
}

TEST(falls_back_where_direct_reads_are_refused) {
    fault = Fault::refuse_direct_read;
    Fixture f(kSmallSlot);
    f.use_all();
    CHECK(f.counters.buffered_reads == kExperts);
}

TEST(short_and_interrupted_reads_are_completed) {
    fault = Fault::short_reads;
    Fixture f(kSmallSlot + kLargeSlot, {kSmall, kLarge});
    f.use_all();
    CHECK(reads_begun >= 4 * kExperts);
}

TEST(a_failed_read_is_never_served) {
    Fixture f(kSmallSlot);
    f.use(0);
    fault = Fault::io_error;
    CHECK(contains(f.error_reading(1), "cannot read experts.bin: "));
    CHECK(!f.cache->cached(0) && !f.cache->cached(1));
    fault = Fault::none;
    f.use(1);
}

TEST(a_failure_that_nobody_waited_for_is_not_served_later) {
    Fixture f(kSmallSlot);
    fault = Fault::io_error;
    CHECK(f.cache->pin(1));
    f.cache->unpin(1);
    fault = Fault::none;
    f.use(1);
}

TEST(a_truncated_file_is_a_failed_read) {
    Fixture f(kSmallSlot);
    f.write(f.contents.size() - 1);
    CHECK(contains(f.error_reading(kExperts - 1), "is shorter than when it was loaded"));
    f.use(kExperts - 2);
}

TEST(the_feed_hands_out_cached_matrices_while_it_reads) {
    Fixture f(4 * kSmallSlot);
    f.use(9);
    fault = Fault::slow;
    Feed feed(*f.cache, {{1, 0, 1, 1}, {9, 0, 1, 9}, {2, 1, 1, 2}}, SIZE_MAX);
    CHECK(feed.next(0, 8).front().tag == 9);
    CHECK(f.cache->cached(1) && f.cache->cached(2));  // the later stage's read has begun too
}

TEST(the_feed_bounds_its_read_ahead) {
    Fixture f(kExperts * kSmallSlot);
    std::vector<Feed::Item> items;
    for (uint32_t matrix = 0; matrix < kExperts; ++matrix) items.push_back({matrix, 0, 1, matrix});
    Feed feed(*f.cache, items, 3 * kSmall);
    CHECK(feed.next(0, 1).size() == 1 && f.counters.misses == 3);
}

TEST(the_feed_delivers_everything_once_at_any_pool_size) {
    std::mt19937 random(2);
    for (size_t slots : {1u, 2u, 5u, 20u}) {
        Fixture f(slots * (kSmallSlot + kLargeSlot), {kSmall, kSmall, kLarge});
        for (int round = 0; round < 200; ++round) {
            std::vector<Feed::Item> items;
            std::set<size_t> wanted[2];
            for (uint32_t matrix = 0; matrix < 3 * kExperts; ++matrix) {
                if (random() % 3) continue;
                const size_t stage = matrix / (2 * kExperts);
                f.cache->note_use(matrix, 1);
                items.push_back({matrix, stage, 1 + random() % 6, matrix});
                wanted[stage].insert(matrix);
            }
            Feed feed(*f.cache, items, random() % (8 * kLarge));
            const size_t stages = round % 7 ? 2 : 1;  // sometimes abandoned, with reads under way
            for (size_t stage = 0; stage < stages; ++stage) {
                for (size_t count = 1; count > 0;) {
                    const auto& batch = feed.next(stage, 4);
                    for (const Feed::Delivery& delivery : batch) {
                        CHECK(f.is_right(static_cast<uint32_t>(delivery.tag), delivery.data));
                        CHECK(wanted[stage].erase(delivery.tag) == 1);
                    }
                    count = batch.size();
                }
                CHECK(wanted[stage].empty());
            }
            f.cache->advance_clock(1);
        }
    }
}

TEST(a_failed_feed_frees_its_slots) {
    Fixture f(2 * kSmallSlot);
    fault = Fault::io_error;
    CHECK(!error_of([&] {
               Feed(*f.cache, {{0, 0, 1, 0}, {1, 0, 1, 1}}, SIZE_MAX).next(0, 8);
           }).empty());
    fault = Fault::none;
    CHECK(f.cache->pin(2) && f.cache->pin(3));
}

TEST(the_feed_hands_out_what_has_arrived_before_what_was_cached) {
    Fixture f(4 * kSmallSlot);
    f.use(8);
    f.use(9);
    fault = Fault::stuck;
    Feed feed(*f.cache, {{1, 0, 1, 1}, {8, 0, 1, 8}, {9, 0, 1, 9}}, SIZE_MAX);
    CHECK(feed.next(0, 1).front().tag == 8);
    fault = Fault::none;
    f.await_read(1);
    CHECK(feed.next(0, 1).front().tag == 1);
}

TEST(a_streamed_matrix_is_read_once_and_counts_as_a_miss) {
    Fixture f(2 * kSmallSlot);
    CHECK(f.cache->stream(1) && !f.cache->stream(1));
    f.await_read(1);
    f.use(1);
    CHECK(f.counters.misses == 1 && f.counters.hits == 0);
    CHECK(f.counters.bytes_read == kSmall && f.counters.bytes_streamed == kSmall);
}

TEST(streaming_evicts_the_coldest_and_never_its_own) {
    Fixture f(3 * kSmallSlot);
    f.use(0, 5);
    f.use(1, 1);
    CHECK(f.cache->stream(2) && f.cache->stream(3));
    CHECK(f.cache->cached(0) && !f.cache->cached(1) && f.cache->cached(2));
    CHECK(f.cache->stream(4) && !f.cache->stream(5));
    f.use(6);  // a needed matrix may take a streamed one's slot
}

TEST(a_stream_that_ends_drops_the_reads_that_have_not_begun) {
    Fixture f(8 * kSmallSlot);
    fault = Fault::stuck;
    for (uint32_t matrix = 0; matrix < 8; ++matrix) CHECK(f.cache->stream(matrix));
    while (reads_under_way < kReaders) pause_briefly();
    f.cache->end_stream();
    fault = Fault::none;
    for (uint32_t matrix = 0; matrix < 8; ++matrix)
        CHECK(f.cache->cached(matrix) == (matrix < kReaders));
    f.use_all();
}

TEST(a_needed_read_goes_before_those_that_were_guessed) {
    std::atomic<bool> held{true};
    std::string order;
    const auto read_named = [&](char name) {
        return std::make_shared<Read>([&, name] {
            while (held) pause_briefly();
            order += name;
        });
    };
    Readers readers(1);
    const std::shared_ptr<Read> guessed = read_named('c');
    readers.submit(read_named('a'), Readers::kNeeded);
    readers.submit(guessed, Readers::kSoon);
    readers.submit(read_named('b'), Readers::kNeeded);
    held = false;
    CHECK(guessed->wait().empty() && order == "abc");
}

TEST(a_guess_that_failed_is_read_again_when_needed) {
    Fixture f(2 * kSmallSlot);
    fault = Fault::io_error;
    CHECK(f.cache->stream(1) && f.cache->stream(2));
    f.await_read(1);
    f.await_read(2);
    CHECK(!f.error_reading(2).empty());
    fault = Fault::none;
    f.use(1);
    f.use(2);
}

TEST(guesses_never_spoil_what_is_needed) {
    std::mt19937 random(3);
    for (size_t slots : {1u, 3u, 12u, 40u}) {
        Fixture f(slots * (kSmallSlot + kLargeSlot), {kSmall, kSmall, kLarge});
        for (int step = 0; step < 3000; ++step) {
            const auto matrix = static_cast<uint32_t>(random() % (3 * kExperts));
            const auto action = random() % 8;
            if (action < 3) f.use(matrix);
            if (action >= 3 && action < 6) f.cache->stream(matrix);
            if (action == 6) f.cache->end_stream();
            if (action == 7) f.cache->note_use(matrix, 2);
        }
    }
}

TEST(dense_weights_are_copied_whole_or_not_at_all) {
    const size_t large = (size_t{9} << 20) + 32;  // several pieces
    Fixture f(large / kExperts + 2 * kSector, {large / kExperts + 64});
    const uint64_t end = f.contents.size();
    DenseWeights dense({{"large", f.file.get(), 96, large},
                        {"last", f.file.get(), end - 7, 7},
                        {"cut", f.file.get(), end - 7, 8}},
                       3, f.counters);
    CHECK(std::memcmp(dense.find(*f.file, "large", large), &f.contents[96], large) == 0);
    dense.settle();
    CHECK(std::memcmp(dense.find(*f.file, "last", 7), &f.contents[end - 7], 7) == 0);
    CHECK(!dense.find(*f.file, "cut", 8) && !dense.find(*f.file, "last", 6) &&
          !dense.find(*f.file, "other", 7));
    CHECK(f.counters.dense_bytes == large + 7);
}

TEST(a_tensor_of_another_file_has_no_dense_copy) {
    Fixture f(kSmallSlot);
    std::filesystem::copy_file(kPath, "other.bin");
    DenseWeights dense({{"norm", f.file.get(), 96, 7}}, 1, f.counters);
    CHECK(dense.find(*f.file, "norm", 7) && !dense.find(File("other.bin"), "norm", 7));
}

const void* map_file(const char* path) {
#ifdef _WIN32
    HANDLE file =
        CreateFileA(path, GENERIC_READ, FILE_SHARE_READ, nullptr, OPEN_EXISTING, 0, nullptr);
    return MapViewOfFile(CreateFileMappingA(file, nullptr, PAGE_READONLY, 0, 0, nullptr),
                         FILE_MAP_READ, 0, 0, 0);
#else
    return mmap(nullptr, 2 * kSector, PROT_READ, MAP_SHARED, open(path, O_RDONLY), 0);
#endif
}

TEST(a_mapping_is_traced_to_its_file_and_not_to_a_copy) {
    Fixture f(kSmallSlot);
    for (const char* path : {"second.bin", "other.bin"}) std::filesystem::copy_file(kPath, path);
    Files files;
    for (const char* path : {kPath, "second.bin"}) {
        const File* file = files.open(path);
        CHECK(files.mapped_at(static_cast<const char*>(map_file(path)) + kSector + 32) == file);
    }
    CHECK(!files.mapped_at(map_file("other.bin")) && !files.mapped_at(f.contents.data()));
}

}  // namespace

int main(int, char** arguments) { tests.at(arguments[1])(); }
