# lightning-bandits gradient-gap --config paper/table3.yaml --data.dir DIR
# Add --data.name statlog for the other set, and put --config paper/proof.yaml last for the other network.
extends: plugts.yaml
rounds: 50
seeds: 4
data:
  name: mushroom
explorer:
  precision: diagonal  # a full Z of width 2,500 is slow, and g(m) does not involve it
