//! `[[webhooks]]`. The position moves only over rows that the receiver has accepted, and one job
//! runs at a time, so rows arrive at least once and in order.

use std::sync::Arc;

use nuthatch_model::{Block, Layout, Type};
use nuthatch_nest::{Input, Nest, Text, Webhook};
use nuthatch_push::{Delivery, Receiver};
use pgrx::pg_sys;

use super::Declared;
use super::job::{Crew, Job};
use super::run::{Position, Turn, Work};
use super::source::Source;
use crate::catalog::health::{Health, State};
use crate::error::{INVALID, OrRaise, error};
use crate::pg::node::items_of;
use crate::pg::role::{self, Role};
use crate::pg::sql::{run_once, sql};
use crate::pg::{self, Snapshot, quote};
use crate::schema::fence::Fence;

const KIND: &str = "webhook";

/// The stored rows that one turn reads. It reads more while `where` lets few of them pass.
const FEWEST_ROWS: usize = 1_000;
const MOST_ROWS: usize = 32_000;

pub(super) fn declare(webhook: &Webhook) -> Declared<'_> {
    let inputs = std::slice::from_ref(&webhook.source);
    Declared { kind: KIND, name: &webhook.name, inputs, definition: webhook.identity(), tables: Vec::new() }
}

/// Completes a webhook's entry in the catalog.
pub(super) fn register(fence: &Fence, chain: i64, webhook: &Webhook) {
    let filter = webhook.predicate.as_ref().map_or_else(|| "true".to_owned(), |text| bind(fence, webhook, text));
    // A cursor that is not following may have an old head, so its worker fills in the next one.
    let cursor = Snapshot::latest(|snapshot| Health::of_cursor(snapshot, chain));
    let after = webhook.since.after_block().or((cursor.state == State::Following).then_some(cursor.head));
    Role::system().run(None, || {
        sql!(
            "UPDATE nuthatch.errand SET host = $4, filter = $5, after_block = $6 WHERE (schema_name, kind, name) = ($1, $2, $3)",
            fence.schema,
            KIND,
            &*webhook.name,
            nuthatch_push::host(&webhook.url).ok(),
            filter,
            after,
        )
    });
}

/// A condition on the row `t`, as Postgres writes it once the fence has passed it.
fn bind(fence: &Fence, webhook: &Webhook, predicate: &str) -> String {
    let (path, table) = (format!("nuthatch.toml: where of webhook {:?}", webhook.name), &webhook.source.table);
    let content = format!("SELECT 1 FROM {} WHERE ({predicate}\n)", quote(table));
    let select = fence.query(&Text::decode(&path, content.as_bytes()).or_raise(), &[]);
    let query = select.query.cast::<pg_sys::Query>().expect("it is one");
    let reads_one_table = matches!(
        items_of::<pg_sys::RangeTblEntry>(&query.rtable)[..],
        [only] if only.relid == pg::relation(fence.schema, table)
    );
    // It runs in the cursor's transactions, where it must take no longer than a row does.
    if query.hasSubLinks || !reads_one_table {
        error(INVALID, format!("{path} reads more than its own row"))
            .hint("Write a condition on the table's columns, with no subquery.")
            .raise();
    }
    // SAFETY: the query has a WHERE, whose columns are all of this one relation.
    unsafe {
        let context = pg_sys::deparse_context_for(c"t".as_ptr(), pg::relation(fence.schema, table));
        pg::string(pg_sys::deparse_expression((*query.jointree).quals, context, true, false))
    }
}

pub(super) fn work(nest: &Nest, name: &str, [tenant, alias]: [&str; 2], filter: String) -> Option<Box<dyn Work>> {
    let webhook = nest.webhooks.iter().find(|webhook| webhook.name == name)?;
    let fewest_rows = FEWEST_ROWS.max(webhook.batch_max as usize);
    Some(Box::new(Sender {
        receiver: Arc::new(Receiver::new(webhook, tenant, alias).ok()?),
        source: webhook.source.clone(),
        filter,
        fewest_rows,
        window_rows: fewest_rows,
        through: -1,
        accepted: 0,
        job: None,
    }))
}

struct Sender {
    receiver: Arc<Receiver>,
    source: Input,
    filter: String,
    fewest_rows: usize,
    window_rows: usize,
    /// The end of the last window.
    through: Block,
    /// How many rows of the block after the position have been accepted. A restart sends them again.
    accepted: usize,
    /// With the block of each row of its window.
    job: Option<(Vec<Block>, Job<Delivery>)>,
}

impl Work for Sender {
    fn turn(&mut self, at: &Position<'_>, crew: &Crew) -> Turn {
        let Some((blocks, job)) = self.job.take() else { return self.start(at, crew) };
        let Some(Delivery { rows, failure }) = job.poll() else {
            self.job = Some((blocks, job));
            return Turn::Idle;
        };
        if rows > 0 {
            let (sent, unsent) = blocks.split_at(self.accepted + rows);
            let done = unsent.first().map_or(self.through, |next| next - 1);
            self.accepted = sent.iter().filter(|&&block| block > done).count();
            at.advance(done);
        }
        failure.map_or(Turn::Worked, Turn::Failed)
    }

    fn drop_above(&mut self, keep: Block) {
        if keep < self.through {
            (self.job, self.accepted) = (None, 0);
        }
    }
}

impl Sender {
    fn start(&mut self, at: &Position<'_>, crew: &Crew) -> Turn {
        if crew.webhooks.free() == 0 {
            return Turn::Idle;
        }
        let after = sql!(
            "WITH registered AS (
                UPDATE nuthatch.errand SET after_block = head_block FROM nuthatch.cursor WHERE id = $1 AND chain_id = $2
                AND after_block IS NULL AND head_block >= 0 AND last_progress_at > created_at
            )
            SELECT after_block FROM nuthatch.errand WHERE id = $1",
            at.id, at.mount.chain => |row| row.optional::<Block>(c"after_block")
        )[0];
        let Some(after) = after else { return Turn::Idle };
        let (after, goal) = (after.max(at.done), at.final_block());
        let stored = Source { feed: at.feeds[0], layout: &self.source.feed.layout };
        let Some(window) = stored.window(after, goal, self.window_rows, &[]) else { return at.skip_to(goal) };
        self.through = window.through;
        let (blocks, rows): (Vec<Block>, Vec<String>) = self.read(at.schema, after).into_iter().unzip();
        let is_sparse = rows.len() < self.fewest_rows / 2;
        self.window_rows = if is_sparse { MOST_ROWS.min(self.window_rows * 2) } else { self.fewest_rows };
        if rows.len() <= self.accepted {
            self.accepted = 0;
            return at.advance(self.through);
        }
        let (receiver, accepted) = (self.receiver.clone(), self.accepted);
        self.job = Some((blocks, crew.webhooks.start(async move || receiver.deliver(&rows[accepted..]).await)));
        Turn::Idle
    }

    /// The window's rows that pass the filter, as JSON, in an order that is the same each time.
    fn read(&self, schema: &str, after: Block) -> Vec<(Block, String)> {
        let Layout { fields, columns } = &self.source.feed.layout;
        let block = quote(&fields[Layout::BLOCK].name);
        let index = fields.iter().find(|field| field.name.ends_with("log_index"));
        let index = index.map_or(block.clone(), |field| quote(&field.name));
        // Most readers of JSON would round a wide number.
        let shown = columns.iter().map(|column| {
            format!("t.{0}{1} AS {0}", quote(&column.name), if column.ty == Type::Numeric { "::text" } else { "" })
        });
        let statement = format!(
            "SELECT t.{block} AS block, (SELECT to_json(r.*)::text FROM (SELECT {}) AS r) COLLATE \"C\" AS body
            FROM {}.{} AS t WHERE t.{block} > {after} AND t.{block} <= {} AND ({}) ORDER BY 1, t.{index}, 2",
            shown.collect::<Vec<_>>().join(", "),
            quote(schema),
            quote(&self.source.table),
            self.through,
            self.filter
        );
        Role::owner().run(None, || {
            // Final rows are whole in any state of the mount, so the log need not hear of that.
            role::set(c"nuthatch.allow_stale", "on", pg_sys::GucAction::GUC_ACTION_SAVE);
            role::set(c"log_min_messages", "error", pg_sys::GucAction::GUC_ACTION_SAVE);
            run_once(&statement, |row| (row.get(c"block"), row.get(c"body"))).1
        })
    }
}
