// Threads that carry out reads: first those that are needed, then those that may be.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace tightfit {

class Read {
public:
    explicit Read(std::function<void()> transfer) : transfer_(std::move(transfer)) {}

    bool done() const { return state_ == State::done; }
    // What the transfer threw; empty if it succeeded.
    const std::string& wait();
    // Fails once a reader has begun it. A cancelled read is never done.
    bool cancel() { return claim(); }

private:
    friend class Readers;
    enum class State { queued, claimed, done };

    bool claim();
    void run();

    std::function<void()> transfer_;
    std::atomic<State> state_{State::queued};
    std::string failure_;
    std::mutex mutex_;
    std::condition_variable finished_;
};

class Readers {
public:
    // A read may be submitted again, with more urgency. It still runs once.
    enum Urgency { kNeeded, kSoon };

    explicit Readers(int count);
    ~Readers();  // drops the reads that have not begun

    void submit(std::shared_ptr<Read>, Urgency);

private:
    void work();
    void stop();

    std::mutex mutex_;
    std::condition_variable wake_;
    std::deque<std::shared_ptr<Read>> queues_[kSoon + 1];
    bool stopping_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace tightfit
