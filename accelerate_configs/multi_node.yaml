# DDP on two machines of four GPUs, which share --output_dir. Run on each machine:
#   accelerate launch --config_file accelerate_configs/multi_node.yaml \
#     --main_process_ip FIRST_MACHINE --machine_rank 0_OR_1 -m rlhf train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8  # Over all machines.
main_process_port: 29500
rdzv_backend: static
same_network: true
