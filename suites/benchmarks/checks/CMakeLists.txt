shardcheck_add_benchmark(checks shardcheck::calibration shardcheck::strategies CLI11::CLI11)
