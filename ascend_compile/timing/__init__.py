"""A model of an NPU's time. It gives only estimates: docs/estimate.md has the method and the error."""
