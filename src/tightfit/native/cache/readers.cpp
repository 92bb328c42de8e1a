#include "readers.h"

#include <utility>

namespace tightfit {

const std::string& Read::wait() {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [this] { return done(); });
    return failure_;
}

bool Read::claim() {
    State expected = State::queued;
    return state_.compare_exchange_strong(expected, State::claimed);
}

void Read::run() {
    if (!claim()) return;
    try {
        transfer_();
    } catch (const std::exception& error) {
        failure_ = error.what();
    }
    {
        std::lock_guard lock(mutex_);
        state_ = State::done;
    }
    finished_.notify_all();
}

Readers::Readers(int count) {
    try {
        for (int i = 0; i < count; ++i) threads_.emplace_back(&Readers::work, this);
    } catch (...) {
        stop();
        throw;
    }
}

Readers::~Readers() { stop(); }

void Readers::submit(std::shared_ptr<Read> read, Urgency urgency) {
    {
        std::lock_guard lock(mutex_);
        queues_[urgency].push_back(std::move(read));
    }
    wake_.notify_one();
}

void Readers::work() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
        auto& queue = queues_[queues_[kNeeded].empty() ? kSoon : kNeeded];
        if (queue.empty()) {
            wake_.wait(lock);
            continue;
        }
        const std::shared_ptr<Read> read = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        read->run();
        lock.lock();
    }
}

void Readers::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

}  // namespace tightfit
