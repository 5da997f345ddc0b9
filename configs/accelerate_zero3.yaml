# accelerate launch --config_file configs/accelerate_zero3.yaml -m liger_dist run --in-place script.py args
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  deepspeed_config_file: configs/zero3_auto.json  # from the folder in which you launch; it holds the "liger_dist" entry
  zero3_init_flag: true
