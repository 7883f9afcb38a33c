shardcheck_add_tests(devices shardcheck::gtest shardcheck::strategies)
