#include "readers.h"

#include <utility>

namespace tightfit {

Readers::Readers(int count) {
    try {
        for (int i = 0; i < count; ++i) threads_.emplace_back(&Readers::work, this);
    } catch (...) {
        stop();
        throw;
    }
}

Readers::~Readers() { stop(); }

std::future<void> Readers::submit(std::function<void()> read) {
    std::packaged_task<void()> task(std::move(read));
    std::future<void> done = task.get_future();
    {
        std::lock_guard lock(mutex_);
        queue_.push_back(std::move(task));
    }
    wake_.notify_one();
    return done;
}

void Readers::work() {
    while (true) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
        if (queue_.empty()) return;
        std::packaged_task<void()> task = std::move(queue_.front());
        queue_.pop_front();
        lock.unlock();
        task();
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
