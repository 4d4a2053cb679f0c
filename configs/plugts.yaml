algorithm: plugts
seeds: 8
