"""Storage types for X and the products that they provide.

`block.Block` is the protocol that each storage type implements, and `conversion` lists the
implementations. `block_matrix.BlockMatrix` combines blocks into one shard's part of X. No other
package depends on which storage type is in use.
"""
