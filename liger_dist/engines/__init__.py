"""DeepSpeed, FSDP and DDP: what each shards and holds."""
