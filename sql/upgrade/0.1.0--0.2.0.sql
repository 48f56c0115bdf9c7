-- A constant default rewrites no table, so this takes the same time for any history, and snapshots from
-- before it keep their rows. Format 1 is the one that 0.1.0 wrote.
ALTER TABLE nuthatch.entity ADD definition_format bigint NOT NULL DEFAULT 1;
ALTER TABLE nuthatch.hot ADD summary_format bigint NOT NULL DEFAULT 1;
ALTER TABLE nuthatch.segment ADD summary_format bigint NOT NULL DEFAULT 1;
