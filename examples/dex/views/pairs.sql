CREATE VIEW pairs AS
SELECT pair, token0, token1, reserve0, reserve1, coalesce(swaps, 0) AS swaps, volume0, volume1
FROM factory__pair_created
LEFT JOIN reserves USING (pair)
LEFT JOIN volumes USING (pair);
