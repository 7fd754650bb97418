"""Float8 training through torchao, which is imported only when float8 is on."""
