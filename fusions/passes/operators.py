"""What operators do to the range of their numbers, which is what a lower precision has to know."""

from fusions.graph.nodes import names

PRODUCTS = names(
    "Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN Attention ms::Attention ms::EmbedLayerNormalization "
    "ms::FusedMatMul ms::GroupQueryAttention ms::MultiHeadAttention ms::NhwcConv"
)
