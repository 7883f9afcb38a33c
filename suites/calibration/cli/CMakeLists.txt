add_executable(calibrate)
shardcheck_add_sources(calibrate PCH c10d DIRECTORIES .)
target_link_libraries(calibrate
  PRIVATE shardcheck::calibration shardcheck::faults shardcheck::strategies CLI11::CLI11)
