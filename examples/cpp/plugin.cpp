// A plug-in for `shardcheck run ./libmine.so:my_ring`.

#include <shardcheck/plugin.h>
#include <shardcheck/strategies/ring.h>

using shardcheck::MaskKind;

const shardcheck::Contract causal_zigzag = {.partition = shardcheck::Partition::zigzag,
                                            .masks = {MaskKind::causal},
                                            .gqa = true,
                                            .backward = true,
                                            .length_multiple = 2};

SHARDCHECK_EXPORT(my_ring, shardcheck::strategies::Ring(), causal_zigzag);
