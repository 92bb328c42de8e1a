// The block of RAM that holds the cached experts.
#pragma once

#include <cstddef>

namespace tightfit {

class Pool {
public:
    explicit Pool(size_t size);
    ~Pool();
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;

    std::byte* data() const { return data_; }

private:
    std::byte* data_;
    [[maybe_unused]] size_t size_;
};

}  // namespace tightfit
