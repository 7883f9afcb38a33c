shardcheck_add_benchmark(mesh shardcheck::distributed)
