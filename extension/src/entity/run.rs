//! Keeps a chain's entities up to date, inside the transactions of its cursor.
//!
//! A circuit is fed from stored rows, so backfill, tip and rebuild are one path. A mount shows its
//! tables only as far as its entities have got, so they may lag and are still never out of step.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nuthatch_model::{Block, FeedId};

use super::group::Group;
use super::running::Running;
use super::{definition, start_over};
use crate::catalog::nests::{self, quarantine};
use crate::error::{CORRUPTED, UNREACHABLE};
use crate::pg;
use crate::pg::sql::sql;
use crate::settings;

/// The least memory that a circuit can work in.
pub const MIN_BYTES: u64 = 8 << 20;

/// How long a commit may work on entities that are behind before the cursor gets its turn.
const TURN: Duration = Duration::from_millis(250);

const OUTAGE_PAUSE: Duration = Duration::from_secs(15);

/// How long a quarantined nest may hold up the others to keep its entities.
const STOPPED_TURN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    Wait,
    StartOver,
}

#[derive(Default)]
pub struct Entities {
    groups: Vec<Group>,
    ids: HashMap<FeedId, i64>,
    /// Those of quarantined nests. They only ever go back, when their tables do.
    stopped: Vec<Group>,
}

impl Entities {
    /// Reads the catalog again. A circuit goes on if nothing has happened to its entity.
    pub fn reload(&mut self, chain: i64) {
        definition::recompile_unreadable(chain);
        // A staged entity that was to be taken over cannot wait for a mount that has stopped.
        let unkept: Vec<String> = sql!(
            "WITH unkept AS (
                UPDATE nuthatch.entity e SET is_kept = false FROM nuthatch.mount next
                JOIN nuthatch.mount live USING (tenant, alias) JOIN nuthatch.nest n ON n.nid = live.nid
                WHERE e.is_kept AND e.schema_name = next.schema_name AND NOT live.is_next AND n.fault IS NOT NULL AND n.chain_id = $1
                RETURNING e.schema_name
            ) SELECT DISTINCT schema_name FROM unkept",
            chain => |row| row.get(c"schema_name")
        );
        unkept.iter().for_each(|schema| start_over(schema));
        let root = settings::scratch_folder().join(format!("circuits/{}/{chain}", pg::database().to_u32()));
        let mut known: HashMap<_, _> =
            self.groups.drain(..).flat_map(|group| group.entities).map(|e| (e.state.clone(), e)).collect();
        self.stopped.clear();
        let listed = sql!(
            "SELECT e.*, nid, fault IS NULL AS is_running, count(*) OVER () AS count
            FROM nuthatch.entity e JOIN nuthatch.mount USING (schema_name) JOIN nuthatch.nest USING (nid)
            WHERE chain_id = $1 AND NOT is_kept ORDER BY schema_name, name",
            chain => |row| {
                let (state, stored) = (row.get::<String>(c"state"), row.optional(c"indexed_block"));
                let (schema, nid, is_running): (String, String, bool) = (row.get(c"schema_name"), row.get(c"nid"), row.get(c"is_running"));
                let memory_bytes = 1 << (settings::entity_memory_bytes() / row.get::<i64>(c"count") as u64).max(MIN_BYTES).ilog2();
                let old = known.remove(&state).filter(|old| is_running && old.stored == stored && Some(old.fed) <= stored && old.memory_bytes == memory_bytes);
                let running = old.or_else(|| Running::read(row, &root, memory_bytes)).map(|running| running.placed(row));
                (state, schema, nid, is_running, running)
            }
        );
        drop(known);
        for folder in std::fs::read_dir(&root).into_iter().flatten().flatten() {
            if listed.iter().all(|(state, ..)| folder.file_name() != **state) {
                let _ = std::fs::remove_dir_all(folder.path());
            }
        }
        for (_, schema, nid, is_running, running) in listed {
            // Only a quarantined nest can still have a definition that cannot be read.
            let Some(running) = running else { continue };
            let groups = if is_running { &mut self.groups } else { &mut self.stopped };
            if groups.last().is_none_or(|group| group.schema != schema) {
                groups.push(Group::new(schema, nid));
            }
            groups.last_mut().expect("there is one").entities.push(running);
        }
        self.ids = nests::feed_ids(chain);
    }

    /// Takes back the rows above a block, which are about to be deleted, for one nest or for all.
    /// False if a nest has stopped.
    pub fn retract(&mut self, keep: Block, nid: Option<&str>) -> bool {
        let is_wanted = |group: &Group| nid.is_none_or(|nid| nid == group.nid) && group.is_above(keep);
        self.stopped.retain_mut(|group| {
            let deadline = Instant::now() + STOPPED_TURN;
            let retract = |group: &mut Group| group.is_unlocked() && group.retract(&self.ids, keep, Some(deadline));
            let is_in_step = !is_wanted(group) || group.attempt(retract).unwrap_or(false);
            group.entities.iter_mut().for_each(Running::stop);
            if !is_in_step {
                start_over(&group.schema);
            }
            is_in_step
        });
        self.each(Outage::StartOver, is_wanted, |group, ids| _ = group.retract(ids, keep, None))
    }

    /// Works on the entities that are behind their tables. False if a nest has stopped.
    pub fn advance(&mut self) -> bool {
        let deadline = Instant::now() + TURN;
        self.each(Outage::Wait, Group::has_work, |group, ids| group.advance(ids, deadline))
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Whether something is still to be written or saved, if not yet.
    pub fn is_unsettled(&self) -> bool {
        self.groups
            .iter()
            .flat_map(|group| &group.entities)
            .any(|entity| entity.stored != Some(entity.fed) || entity.has_much_unsaved())
    }

    /// Whether [`Entities::advance`] has something to do.
    pub fn has_work(&self) -> bool {
        self.groups.iter().any(Group::has_work)
    }

    fn each(
        &mut self,
        on_outage: Outage,
        is_wanted: impl Fn(&Group) -> bool,
        work: impl Fn(&mut Group, &HashMap<FeedId, i64>),
    ) -> bool {
        let before = self.groups.len();
        self.groups.retain_mut(|group| {
            let Some(Err(failure)) = is_wanted(group).then(|| group.attempt(|group| work(group, &self.ids))) else {
                return true;
            };
            let (is_away, is_corrupt) = (failure.code == UNREACHABLE, failure.code == CORRUPTED);
            // An object store that is away is waited for, unless a reorg needs the entities now.
            if is_away && on_outage == Outage::Wait {
                group.rest(OUTAGE_PAUSE);
                return true;
            } else if is_away {
                start_over(&group.schema);
            } else if is_corrupt && group.entities.iter().any(|entity| entity.is_restored) {
                // State that came from disk may be what is wrong, and a replay needs none.
                sql!("UPDATE nuthatch.entity SET state = DEFAULT WHERE schema_name = $1", &*group.schema);
            } else {
                quarantine(&group.nid, &format!("entity {:?}: {failure}", group.current));
                if is_corrupt {
                    start_over(&group.schema);
                }
            }
            false
        });
        self.groups.len() == before
    }
}
