shardcheck_add_tests(faults shardcheck::faults shardcheck::strategies)
shardcheck_add_reports("${PROJECT_SOURCE_DIR}/suites/reports" LABELS faults)
