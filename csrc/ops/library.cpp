// The namespace's owner. Each operator adds itself in a fragment, beside its own code.
#include <torch/library.h>

TORCH_LIBRARY(torch_ext, library) {}
