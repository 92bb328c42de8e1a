// Runs the operators on the cases that test_operators.py sends to its standard input.
//
// Everything is sent as a length and that many bytes. Each array gets an allocation of exactly its
// size, so that AddressSanitizer sees any read past its end.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "operators/attention.h"
#include "operators/delta_net.h"
#include "operators/matmul.h"

using namespace tightfit::operators;

namespace tightfit::operators {
extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels;
}

namespace {

template <typename Element>
std::vector<Element> receive() {
    uint64_t bytes;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
    std::vector<Element> values(bytes / sizeof(Element));
    if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::exit(2);
    return values;
}

size_t number() { return receive<uint64_t>().at(0); }

void send(const std::vector<float>& values) {
    const uint64_t bytes = values.size() * sizeof(float);
    std::fwrite(&bytes, sizeof bytes, 1, stdout);
    if (bytes) std::fwrite(values.data(), bytes, 1, stdout);
    std::fflush(stdout);
}

void run(Operator& chosen, size_t threads) {
    chosen.plan(threads);
    std::vector<std::thread> team;
    for (size_t i = 0; i < threads; ++i) team.emplace_back([&chosen, i] { chosen.run(i); });
    for (std::thread& thread : team) thread.join();
}

struct Array {
    std::vector<std::byte> bytes = receive<std::byte>();
    std::vector<uint64_t> strides = receive<uint64_t>();

    Rows rows() const {
        return {bytes.empty() ? nullptr : bytes.data(), strides.at(0), strides.at(1),
                strides.at(2)};
    }
};

// The matrices come in batches, as paged experts do.
void multiply(Matmul& matmul, size_t threads) {
    const auto type = static_cast<Type>(number());
    const size_t columns = number();
    const auto inputs = receive<float>();
    matmul.begin(type, columns);
    for (size_t at = 0; at < inputs.size(); at += columns) matmul.add_input(&inputs[at]);
    std::vector<float> results;
    for (size_t batches = number(); batches > 0; --batches) {
        std::vector<std::vector<std::byte>> matrices(number());
        std::vector<std::vector<float>> outputs;
        matmul.clear_matrices();
        for (auto& weights : matrices) {
            const size_t rows = number();
            weights = receive<std::byte>();
            matmul.add_matrix(weights.data(), rows, weights.size() / rows);
            for (uint64_t input : receive<uint64_t>())
                matmul.add_product(input, outputs.emplace_back(rows, NAN).data());
        }
        run(matmul, threads);
        for (const auto& each : outputs) results.insert(results.end(), each.begin(), each.end());
    }
    send(results);
}

void attend(Attention& attention, size_t threads) {
    const auto n = receive<uint64_t>();
    const Array queries, keys, values, mask;
    const auto cells = receive<int32_t>();
    const auto sinks = receive<float>(), factors = receive<float>();
    std::vector<float> output(n[0] * n[1] * n[2] * n[6], NAN);
    attention.begin({n[0], n[1], n[2], n[3], n[4], n[5], n[6], static_cast<Type>(n[7]),
                     static_cast<Type>(n[8]), queries.rows(), keys.rows(), values.rows(),
                     mask.rows(), cells.empty() ? nullptr : cells.data(),
                     sinks.empty() ? nullptr : sinks.data(), factors[0], factors[1],
                     output.data()});
    run(attention, threads);
    send(output);
}

void recur(DeltaNet& delta_net, size_t threads) {
    const auto n = receive<uint64_t>();
    const Array queries, keys, values, gates, betas;
    const auto state = receive<float>();
    std::vector<float> output(n[0] * n[1] * n[2] * n[4], NAN), states(n[5] * state.size(), NAN);
    delta_net.begin({n[0], n[1], n[2], n[3], n[3], n[4], queries.rows(), keys.rows(), values.rows(),
                     gates.rows(), betas.rows(), state.data(), output.data(), states.data(), n[5],
                     state.size()});
    run(delta_net, threads);
    output.insert(output.end(), states.begin(), states.end());
    send(output);
}

}  // namespace

int main(int, char** arguments) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    // Not through kernels_at(), since a table that the CPU cannot run is emulated here.
    const Kernels* const tables[] = {&kAvx2Kernels, &kAvxVnniKernels, &kAvx512VnniKernels};
    const Kernels& kernels = *tables[std::atoi(arguments[1]) - 1];
    Matmul matmul(kernels);
    Attention attention(kernels);
    DeltaNet delta_net(kernels);
    while (true) {
        const size_t kind = number(), threads = number();
        if (kind == 0) multiply(matmul, threads);
        if (kind == 1) attend(attention, threads);
        if (kind == 2) recur(delta_net, threads);
    }
}
