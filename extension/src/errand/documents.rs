//! `[[ipfs]]`. The position runs ahead and lists each document in `nuthatch.document`, so that one
//! that cannot be had holds up no other.
//!
//! A document stands at the first row that names it. Deleting by block therefore removes it exactly
//! when its last source row goes.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nuthatch_ipfs::{Column, Failure, Gateways, Reference, Selector};
use nuthatch_model::{Block, Layout, Type, text};
use nuthatch_nest::{DocumentRows, Documents, Nest};
use nuthatch_query::{Cell, Value, row};
use pgrx::prelude::*;
use serde::de::IgnoredAny;

use super::Declared;
use super::heap::Heap;
use super::job::{Crew, Job};
use super::run::{Position, Turn, Work};
use super::source::{self, Source};
use crate::pg::sql::sql;
use crate::scan::datum::Writer;
use crate::{pg, settings};

pub(super) const KIND: &str = "ipfs";

const FIRST_DOCUMENT_INDEX: i64 = 625_000;
const FIRST_ELEMENT_INDEX: i64 = 626_000;

/// The source rows that one turn reads.
const WINDOW_ROWS: usize = 2_000;

/// A longer reference would not fit in an index.
const MAX_REFERENCE_BYTES: usize = 2_000;

/// Postgres takes about a hundred bytes of memory for each value that it parses.
const MAX_JSON_MARKS: usize = 1_000_000;

/// A value of the setting, and its gateways. A job makes those, because loading certificates is slow.
type Chosen = (String, OnceLock<Result<Gateways, String>>);
pub(super) type SharedGateways = Rc<RefCell<Arc<Chosen>>>;

#[pg_extern]
fn ipfs_cid(value: &str) -> Option<String> {
    Reference::find(&text::to_bytes(value)).map(|reference| reference.to_string())
}

pub(super) fn declare(documents: &Documents) -> Declared<'_> {
    let Documents { name, source, rows, .. } = documents;
    let heap = |name: &str, key: &'static str, own: &[(&str, Type)]| {
        let mut layout = Layout::synthetic(source.feed.timestamps);
        own.iter().for_each(|&(name, ty)| layout.push_nullable(name, ty));
        Heap { name: name.to_owned(), layout, key }
    };
    let own = [("cid", Type::Text), ("content", Type::Text), ("verified", Type::Bool), ("document", Type::Json)];
    let mut tables = vec![heap(name, "cid", &own)];
    if let Some(rows) = rows {
        let mut own = vec![("cid", Type::Text)];
        own.extend(["document_log_index", "source_log_index", "element"].map(|name| (name, Type::Integer)));
        own.extend(rows.columns.iter().map(|column| (column.name.as_str(), column.ty.stored())));
        tables.push(heap(&rows.table, "cid, element", &own));
    }
    Declared { kind: KIND, name, inputs: std::slice::from_ref(source), definition: documents.identity(), tables }
}

pub(super) fn work(nest: &Nest, name: &str, gateways: &SharedGateways) -> Option<Box<dyn Work>> {
    let declared = nest.documents.iter().find(|documents| documents.name == name)?.clone();
    let tables = declare(&declared).tables;
    Some(Box::new(Fetcher { declared, tables, gateways: gateways.clone(), jobs: Vec::new() }))
}

struct Fetcher {
    declared: Documents,
    /// That of the documents, and then any of their elements.
    tables: Vec<Heap>,
    gateways: SharedGateways,
    jobs: Vec<(Wanted, Job<Result<Fetched, Failure>>)>,
}

struct Wanted {
    cid: String,
    block: Block,
    /// Its number among the documents that are first named in its block.
    slot: i64,
    /// The implicit fields of its first source row.
    place: Vec<Value>,
}

struct Fetched {
    content: Option<String>,
    looks_like_json: bool,
    elements: Result<Vec<Vec<Value>>, Failure>,
}

impl Work for Fetcher {
    fn turn(&mut self, at: &Position<'_>, crew: &Crew) -> Turn {
        let ended = self.jobs.iter().enumerate().find_map(|(i, (_, job))| Some((i, job.poll()?)));
        if let Some((i, outcome)) = ended {
            let (wanted, _) = self.jobs.swap_remove(i);
            self.finish(at, &wanted, outcome);
            return Turn::Worked;
        }
        let wait = self.start(at, crew);
        match self.list(at) {
            Turn::Idle => wait.map_or(Turn::Idle, Turn::Wait),
            other => other,
        }
    }

    fn drop_above(&mut self, keep: Block) {
        self.jobs.retain(|(wanted, _)| wanted.block <= keep);
    }
}

impl Fetcher {
    /// Lists the documents that the next source rows name for the first time.
    fn list(&self, at: &Position<'_>) -> Turn {
        let Documents { source, cid_field, cid_json_path, json_match, .. } = &self.declared;
        let implicit = Layout::event(source.feed.timestamps).fields.len();
        let fields: Vec<usize> = (1..implicit).chain([*cid_field]).collect();
        let stored = Source { feed: at.feeds[0], layout: &source.feed.layout };
        let Some(window) = stored.window(at.done, at.mount.indexed, WINDOW_ROWS, &fields) else {
            return at.skip_to(at.mount.indexed);
        };
        let selector = cid_json_path.clone().map(|key| Selector { key, matching: json_match.clone() });
        let is_text = source.feed.layout.fields[*cid_field].ty == Type::Text;
        let (mut cids, mut blocks, mut places) = (Vec::<String>::new(), Vec::<Block>::new(), Vec::<Vec<u8>>::new());
        for i in 0..window.rows {
            let Cell::Bytes(value) = window.columns[implicit].cell(i) else { continue };
            let value = if is_text { text::to_bytes(&String::from_utf8_lossy(value)) } else { value.to_vec() };
            let found = match &selector {
                Some(selector) => selector.find(&value),
                None => Vec::from_iter(Reference::find(&value)),
            };
            for cid in found.iter().map(Reference::to_string).filter(|cid| cid.len() <= MAX_REFERENCE_BYTES) {
                let mut place = Vec::new();
                window.columns[..implicit].iter().for_each(|column| row::put(&mut place, column.cell(i)));
                cids.push(cid);
                blocks.push(source::number(window.columns[Layout::BLOCK].cell(i)));
                places.push(place);
            }
        }
        sql!(
            "INSERT INTO nuthatch.document (errand, cid, block_number, slot, place)
            SELECT $1, cid, block, row_number() OVER (PARTITION BY block ORDER BY n) - 1, place FROM (
                SELECT DISTINCT ON (cid) * FROM unnest($2, $3, $4) WITH ORDINALITY AS named (cid, block, place, n)
                WHERE (SELECT true FROM nuthatch.document d WHERE d.errand = $1 AND d.cid = named.cid) IS NULL
                ORDER BY cid, n
            ) AS new",
            at.id,
            cids,
            blocks,
            places
        );
        at.advance(window.through)
    }

    /// Starts on the documents that are due, and says how long it is until the next one is.
    fn start(&mut self, at: &Position<'_>, crew: &Crew) -> Option<Duration> {
        let free = crew.documents.free();
        let running: Vec<String> = self.jobs.iter().map(|(wanted, _)| wanted.cid.clone()).collect();
        let next = sql!(
            "SELECT *, extract(epoch FROM retry_at - clock_timestamp())::float8 AS seconds FROM nuthatch.document
            WHERE errand = $1 AND retry_at IS NOT NULL AND cid <> ALL ($2) ORDER BY retry_at LIMIT $3",
            at.id, running, free as i64 => |found| {
                let place = row::values(&found.get::<Vec<u8>>(c"place")).collect();
                let wanted = Wanted { cid: found.get(c"cid"), block: found.get(c"block_number"), slot: found.get(c"slot"), place };
                (wanted, found.get::<f64>(c"seconds"))
            }
        );
        let setting = settings::text(&settings::IPFS_GATEWAYS);
        if self.gateways.borrow().0 != setting {
            *self.gateways.borrow_mut() = Arc::new((setting, OnceLock::new()));
        }
        for (wanted, seconds) in next {
            if seconds > 0.0 {
                return Some(Duration::from_secs_f64(seconds.min(3600.0)));
            }
            let gateways = Arc::clone(&*self.gateways.borrow());
            let (cid, rows) = (wanted.cid.clone(), self.declared.rows.clone());
            self.jobs.push((wanted, crew.documents.start(async move || fetch(&gateways, &cid, rows.as_ref()).await)));
        }
        None
    }

    fn finish(&self, at: &Position<'_>, wanted: &Wanted, outcome: Result<Fetched, Failure>) {
        let is_stored = outcome.is_ok();
        let failure = outcome.and_then(|fetched| self.store(at.schema, wanted, fetched)).err();
        sql!(
            "UPDATE nuthatch.document SET is_stored = $3, attempts = attempts + 1, last_error = left($4, 2000),
                retry_at = CASE WHEN $5 THEN clock_timestamp() + interval '1 second' * 2 ^ least(attempts, 14) END
            WHERE errand = $1 AND cid = $2",
            at.id,
            &*wanted.cid,
            is_stored,
            failure.as_ref().map(|failure| failure.to_string().replace('\0', " ")),
            failure.as_ref().is_some_and(Failure::retry_can_help)
        );
    }

    /// An error means that the document is stored, and its elements do not fit.
    fn store(&self, schema: &str, wanted: &Wanted, fetched: Fetched) -> Result<(), Failure> {
        let (place, implicit) = (&wanted.place, wanted.place.len());
        let log_index = self.tables[0].layout.fields.iter().position(|field| field.name == "log_index");
        let log_index = log_index.expect("it is an implicit column");
        let cid = Cell::Bytes(wanted.cid.as_bytes());
        let own_index = Cell::Int((FIRST_DOCUMENT_INDEX + wanted.slot).min(FIRST_ELEMENT_INDEX - 1).into());
        let content = fetched.content.as_ref().map_or(Cell::Null, |content| Cell::Bytes(content.as_bytes()));
        let json = fetched.content.as_deref().filter(|_| fetched.looks_like_json).map(without_mark);
        let json = json.map(|json| Cell::Bytes(json.as_bytes())).filter(|&json| is_jsonb(json));
        let own = [cid, content, Cell::Bool(true), json.unwrap_or(Cell::Null)];
        self.tables[0].insert(schema, 1, |_, field| match field.checked_sub(implicit) {
            Some(field) => own[field],
            None if field == log_index => own_index,
            None => Cell::from(&place[field]),
        });
        let elements = fetched.elements?;
        if let Some(table) = self.tables.get(1) {
            table.insert(schema, elements.len(), |element, field| match field.checked_sub(implicit) {
                Some(0) => cid,
                Some(1) => own_index,
                Some(2) => Cell::from(&place[log_index]),
                Some(3) => Cell::Int(element as i128),
                Some(field) => Cell::from(&elements[element][field - 4]),
                None if field == log_index => Cell::Int((FIRST_ELEMENT_INDEX + element as i64).into()),
                None => Cell::from(&place[field]),
            });
        }
        Ok(())
    }
}

/// `jsonb` refuses some JSON, such as `\u0000` and numbers beyond `numeric`.
fn is_jsonb(json: Cell<'_>) -> bool {
    pg::attempt(|| pg::node::scratch(|| Writer::new(Type::Json).write(json).is_some())).is_ok()
}

fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Runs on a job's thread.
async fn fetch(chosen: &Chosen, cid: &str, rows: Option<&DocumentRows>) -> Result<Fetched, Failure> {
    let gateways = chosen.1.get_or_init(|| {
        let urls = chosen.0.split(',').map(str::trim).filter(|url| !url.is_empty());
        Gateways::new(&urls.map(str::to_owned).collect::<Vec<_>>())
    });
    let gateways =
        gateways.as_ref().map_err(|cause| Failure::Unavailable(format!("nuthatch.ipfs_gateways: {cause}")))?;
    let bytes = gateways.fetch(&cid.parse::<Reference>()?).await?;
    let looks_like_json = bytes.iter().filter(|&&byte| matches!(byte, b',' | b'[' | b'{')).count() <= MAX_JSON_MARKS
        && str::from_utf8(&bytes).is_ok_and(|json| serde_json::from_str::<IgnoredAny>(without_mark(json)).is_ok());
    Ok(Fetched {
        content: rows.is_none_or(|rows| rows.keep_content).then(|| text::from_bytes(&bytes).into_owned()),
        looks_like_json,
        elements: rows.map_or(Ok(Vec::new()), |rows| project(&bytes, rows)),
    })
}

fn project(document: &[u8], rows: &DocumentRows) -> Result<Vec<Vec<Value>>, Failure> {
    let columns: Vec<_> =
        rows.columns.iter().map(|column| Column { name: column.key.clone(), ty: column.ty }).collect();
    let value = |cell: nuthatch_ipfs::Cell| match cell {
        nuthatch_ipfs::Cell::Text(text) => Value::Bytes(text.into_bytes()),
        nuthatch_ipfs::Cell::U64(number) => Value::Int(number.into()),
        nuthatch_ipfs::Cell::I64(number) => Value::Int(number.into()),
        nuthatch_ipfs::Cell::Bool(flag) => Value::Bool(flag),
        nuthatch_ipfs::Cell::Address(address) => Value::Bytes(address.to_vec()),
    };
    let elements = nuthatch_ipfs::project(document, &columns, rows.max_rows as usize)?;
    Ok(elements.into_iter().map(|cells| cells.into_iter().map(value).collect()).collect())
}
