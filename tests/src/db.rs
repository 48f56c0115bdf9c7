//! A connection that speaks in text, as psql does.

use std::sync::{Arc, Mutex};

use postgres::{Client, NoTls, SimpleQueryMessage};

use crate::{CHAIN_ID, NestFiles};

pub struct Db {
    pub client: Client,
    notices: Arc<Mutex<Vec<String>>>,
}

impl Db {
    /// `host` is the socket's folder, and after a colon the port if it is not the usual one.
    pub fn connect(host: &str, database: &str) -> Result<Self, postgres::Error> {
        let notices = Arc::<Mutex<Vec<String>>>::default();
        let sink = notices.clone();
        let mut config = postgres::Config::new();
        let (folder, port) = host.split_once(':').unwrap_or((host, "5432"));
        config.host(folder).port(port.parse().expect("a port is a number")).user("postgres").dbname(database);
        config.notice_callback(move |notice| sink.lock().expect("no holder panics").push(notice.to_string()));
        Ok(Self { client: config.connect(NoTls)?, notices })
    }

    /// The rows of the statements, each with `|` between its values, or the whole error.
    pub fn try_rows(&mut self, sql: &str) -> Result<Vec<String>, String> {
        let messages = self
            .client
            .simple_query(sql)
            .map_err(|error| error.as_db_error().map_or(error.to_string(), ToString::to_string))?;
        let rows = messages
            .iter()
            .filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
        Ok(rows.map(|row| (0..row.len()).map(|i| row.get(i).unwrap_or("NULL")).collect::<Vec<_>>().join("|")).collect())
    }

    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        match self.try_rows(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {sql:.600}"),
        }
    }

    /// The rows, a line each.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        self.rows(sql).join("\n")
    }

    #[track_caller]
    pub fn number(&mut self, sql: &str) -> f64 {
        self.run(sql).parse().expect("the query returns one number")
    }

    #[track_caller]
    pub fn fails(&mut self, sql: &str, expected: &str) {
        let outcome = self.try_rows(sql);
        assert!(
            outcome.as_ref().is_err_and(|error| error.contains(expected)),
            "expected {expected:?} from {sql:.600}\ngot {outcome:?}"
        );
    }

    /// Waits until a query gives a result, and fails with its last one if it never does.
    #[track_caller]
    pub fn until(&mut self, sql: &str, expected: &str) {
        let began = std::time::Instant::now();
        crate::wait_until(sql, || {
            let found = self.run(sql);
            assert!(found == expected || began.elapsed().as_secs() < 40, "{sql} gives {found:?}, not {expected:?}");
            found == expected
        });
    }

    /// The notices and warnings since this was last called.
    pub fn notices(&mut self) -> String {
        std::mem::take(&mut *self.notices.lock().expect("no holder panics")).join("\n")
    }

    /// Adds or updates the chain `dev`, polled often and final at a depth.
    pub fn add_chain(&mut self, urls: &[&str], finality: u64) {
        let urls = urls.iter().map(|url| format!("'{url}'")).collect::<Vec<_>>().join(", ");
        self.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY[{urls}], chain_id => {CHAIN_ID}, finality => '{finality}', poll_interval => '20 ms')"));
    }

    #[track_caller]
    pub fn mount(&mut self, alias: &str, nest: &NestFiles) -> String {
        self.run(&nest.mount(alias))
    }

    #[track_caller]
    pub fn wait(&mut self, alias: &str) {
        self.run(&format!("CALL nuthatch.wait('{alias}', timeout => '60 s')"));
    }
}
