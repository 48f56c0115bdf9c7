-- Reads a mount through psql, and prints the report that `tests/e2e/clients.rs` describes.
\set ON_ERROR_STOP on
\getenv address ADDRESS
\getenv amount AMOUNT
CALL nuthatch.wait('n', timeout => '60 s');

\o | cut -d '|' -f 2
\dEv n.*
\o | cut -d '|' -f 1,2
\d n.c__all
\o
SELECT * FROM n.c__all ORDER BY _seq LIMIT 1;

-- One transaction keeps one server connection, even behind a pooler.
BEGIN;
PREPARE bound AS SELECT count(*) FROM n.c__all WHERE who = $1 AND high = $2 AND block_number <= $3;
SELECT format('EXECUTE bound(%L, %s, %s)', :'address', :'amount', block) FROM generate_series(1, 12) AS block \gexec
DEALLOCATE bound;
COMMIT;
