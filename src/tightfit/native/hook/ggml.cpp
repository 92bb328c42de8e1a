#include "ggml.h"

#include <utility>

namespace tightfit::ggml {

Api::Api(FindSymbol find) {
#define RESOLVE(name) resolve(name, find, "ggml_" #name)
    RESOLVE(init);
    RESOLVE(free);
    RESOLVE(tensor_overhead);
    RESOLVE(new_tensor_3d);
    RESOLVE(set_name);
    RESOLVE(get_data);
    RESOLVE(mul_mat_id);
    RESOLVE(op_name);
    RESOLVE(row_size);
    RESOLVE(new_graph);
    RESOLVE(build_forward_expand);
    RESOLVE(graph_nodes);
    RESOLVE(backend_dev_by_name);
    RESOLVE(backend_dev_backend_reg);
    RESOLVE(backend_dev_init);
    RESOLVE(backend_dev_count);
    RESOLVE(backend_dev_get);
    RESOLVE(backend_dev_buffer_from_host_ptr);
    RESOLVE(backend_dev_buffer_type);
    RESOLVE(backend_buft_alloc_buffer);
    RESOLVE(backend_buffer_get_base);
    RESOLVE(backend_buffer_init_tensor);
    RESOLVE(backend_free);
    RESOLVE(backend_tensor_set_async);
    RESOLVE(backend_synchronize);
    RESOLVE(backend_graph_compute_async);
    RESOLVE(backend_reg_get_proc_address);
#undef RESOLVE
}

Status NodeRunner::operator()(Tensor** nodes, size_t count) const {
    if (count == 0) return kSuccess;
    struct Loan {
        Graph& graph;
        Tensor** nodes;
        int count;
        ~Loan() {
            graph.nodes = nodes;
            graph.node_count = count;
        }
    } loan{*graph, std::exchange(graph->nodes, nodes),
           std::exchange(graph->node_count, static_cast<int>(count))};
    return compute(backend, graph);
}

}  // namespace tightfit::ggml
