# slp_sweep_delta_eps.yaml for a CPU: on Reuters, with the features of a frozen MiniLM.
extends: slp_sweep_delta_eps.yaml
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
seeds: 3
