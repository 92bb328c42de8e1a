// Threads that carry out reads in the order they were asked for.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace tightfit {

class Readers {
public:
    explicit Readers(int count);
    ~Readers();

    // The future holds whatever the read throws.
    std::future<void> submit(std::function<void()> read);

private:
    void work();
    void stop();

    std::mutex mutex_;
    std::condition_variable wake_;
    std::deque<std::packaged_task<void()>> queue_;
    bool stopping_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace tightfit
