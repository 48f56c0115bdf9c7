//! What the engine needs from the catalog to move segments and to keep mirrors.

use std::collections::HashMap;
use std::rc::Rc;

use nuthatch_bgworker::{Archive, Stray};
use nuthatch_lake::{Mirror, Table};
use nuthatch_model::{Block, FeedId};
use nuthatch_nest::Nest;

use crate::catalog::homes;
use crate::pg::sql::sql;

pub(super) struct Publication {
    tenant: String,
    alias: String,
    nest: Rc<Nest>,
}

/// `nests` are the ones that run. The publications are in the order of the mirrors.
pub(super) fn load(chain: i64, revision: i64, nests: &HashMap<String, Rc<Nest>>) -> (Archive, Vec<Publication>) {
    let home = homes::current(chain, revision);
    let strays = sql!("SELECT * FROM nuthatch.stray WHERE chain_id = $1 ORDER BY feed, first_block", chain => |row| Stray {
        feed: row.get::<String>(c"identity").parse().expect("an identity is a hash"),
        segment: homes::listed(row),
        to: home.clone().filter(|_| !row.get::<bool>(c"is_children")),
    });
    let published = sql!(
        "SELECT tenant, alias, url, nid, published_at IS NULL AS is_new
        FROM nuthatch.publication JOIN nuthatch.mount USING (tenant, alias) WHERE NOT is_next"
        => |row| {
            let [tenant, alias, url, nid] = [c"tenant", c"alias", c"url", c"nid"].map(|name| row.get::<String>(name));
            let nest = nests.get(&nid)?.clone();
            let mirror = Mirror::new(homes::folder(&url), format!("{tenant}/{alias}"));
            let mirror = if row.get::<bool>(c"is_new") { mirror.doubted() } else { mirror };
            Some((mirror, Publication { tenant, alias, nest }))
        }
    );
    let (mirrors, publications) = published.into_iter().flatten().unzip();
    (Archive { home, strays, mirrors }, publications)
}

impl Publication {
    /// The caller holds the cursor's row, so these are all of one moment.
    pub fn tables(&self, ids: &HashMap<FeedId, i64>) -> Vec<Table> {
        let mut tables = Vec::new();
        for table in &self.nest.tables {
            for (feed, suffix) in table.feeds().zip(["", ".undecoded"]) {
                let segments = sql!(
                    "SELECT hash, first_block, last_block, cut_block, rows, length FROM nuthatch.segment
                    WHERE feed = $1 ORDER BY first_block",
                    ids[&feed.id] => homes::listed
                );
                // A quiet table is whole far beyond its last cut, which spares a seeded database reading that again.
                let through = sql!(
                    "SELECT least(
                        coalesce(b.indexed_block, least(k.confirmed_block, k.indexed_block)),
                        (SELECT min(first_block) - 1 FROM nuthatch.hot WHERE feed = $2)) AS through
                    FROM nuthatch.cursor k LEFT JOIN nuthatch.backfill b ON b.chain_id = k.chain_id AND b.feed = $2
                    WHERE k.chain_id = $1",
                    self.nest.chain_id, ids[&feed.id] => |row| row.get::<Block>(c"through")
                )[0];
                let through = segments.last().map_or(through, |last| last.cut.max(through));
                let name = format!("{}{suffix}", table.name);
                tables.push(Table { name, feed: feed.id, layout: feed.layout.clone(), segments, through });
            }
        }
        tables
    }

    pub fn record(&self, outcome: &Result<Option<Block>, String>) {
        let (tenant, alias) = (&*self.tenant, &*self.alias);
        match outcome {
            Ok(sealed) => sql!(
                "UPDATE nuthatch.publication SET published_block = $3, published_at = clock_timestamp(), last_error = NULL
                WHERE tenant = $1 AND alias = $2",
                tenant, alias, *sealed,
            ),
            Err(cause) => {
                sql!("UPDATE nuthatch.publication SET last_error = $3 WHERE tenant = $1 AND alias = $2", tenant, alias, &**cause)
            }
        };
    }
}
