"""All that this plugin uses of torch's private names."""

import torch

# fp8 products with a scale for each row and each column, as torchao calls them.
scaled_matmul = torch._scaled_mm
scaled_grouped_matmul = torch._scaled_grouped_mm
