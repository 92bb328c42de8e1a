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

// Most readers stay free of background work, so that a needed read starts at once.
Readers::Readers(int count) : most_in_background_((count + 2) / 3) {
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
        const Urgency urgency = !queues_[kNeeded].empty() ? kNeeded
                                : !queues_[kSoon].empty() ? kSoon
                                                          : kSometime;
        const bool background = urgency == kSometime;
        if (queues_[urgency].empty() || (background && in_background_ == most_in_background_)) {
            wake_.wait(lock);
            continue;
        }
        const std::shared_ptr<Read> read = std::move(queues_[urgency].front());
        queues_[urgency].pop_front();
        in_background_ += background;
        lock.unlock();
        read->run();
        lock.lock();
        in_background_ -= background;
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
