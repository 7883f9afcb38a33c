shardcheck_add_tests(comparison shardcheck::calibration)
