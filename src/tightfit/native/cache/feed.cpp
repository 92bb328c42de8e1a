#include "feed.h"

#include <algorithm>
#include <utility>

namespace tightfit {

Feed::Feed(ExpertCache& cache, std::vector<Item> items, size_t read_ahead)
    : cache_(cache), items_(std::move(items)), read_ahead_(read_ahead) {
    auto turn = [&](const Item& item) {
        return std::pair(item.stage, !cache_.cached(item.matrix));
    };
    std::stable_sort(items_.begin(), items_.end(),
                     [&](const Item& a, const Item& b) { return turn(a) < turn(b); });
    pin_ahead();
}

Feed::~Feed() {
    release(delivered_);
    release(waiting_);
}

const std::vector<Feed::Delivery>& Feed::next(size_t stage, size_t most_cost) {
    release(delivered_);
    batch_.clear();
    pin_ahead();
    if (waiting_.empty() || waiting_.front().item.stage != stage) return batch_;

    auto ready = [&](const Pinned& pinned) {
        return pinned.item.stage == stage && cache_.ready(pinned.item.matrix);
    };
    if (std::none_of(waiting_.begin(), waiting_.end(), ready))
        cache_.wait(waiting_.front().item.matrix);

    size_t cost = 0;
    // What has just arrived goes first, which frees the read-ahead and so keeps the disk busy.
    for (const bool arrived : {true, false}) {
        for (auto pinned = waiting_.begin(); pinned != waiting_.end();) {
            const bool fits = batch_.empty() || cost + pinned->item.cost <= most_cost;
            if (fits && (pinned->bytes_read > 0) == arrived && ready(*pinned)) {
                cost += pinned->item.cost;
                batch_.push_back({pinned->item.tag, cache_.wait(pinned->item.matrix)});
                delivered_.push_back(*pinned);
                pinned = waiting_.erase(pinned);
            } else {
                ++pinned;
            }
        }
    }
    return batch_;
}

// Strictly in order, so a later stage can never hold the slot that an earlier one waits for.
void Feed::pin_ahead() {
    for (; next_to_pin_ < items_.size(); ++next_to_pin_) {
        const Item& item = items_[next_to_pin_];
        const size_t bytes = cache_.cached(item.matrix) ? 0 : cache_.bytes(item.matrix);
        if (bytes_ahead_ > 0 && bytes_ahead_ + bytes > read_ahead_) return;
        if (!cache_.pin(item.matrix)) return;
        bytes_ahead_ += bytes;
        waiting_.push_back({item, bytes});
    }
}

void Feed::release(std::vector<Pinned>& list) {
    for (const Pinned& pinned : list) {
        cache_.unpin(pinned.item.matrix);
        bytes_ahead_ -= pinned.bytes_read;
    }
    list.clear();
}

}  // namespace tightfit
