SELECT DISTINCT ON (address) address AS pair, reserve0, reserve1
FROM pair__sync
ORDER BY address, _seq DESC
