# slp_sweep_v.yaml for a CPU: on Reuters, with the features of a frozen MiniLM.
extends: slp_sweep_v.yaml
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
seeds: 3
