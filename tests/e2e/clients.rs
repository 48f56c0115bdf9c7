//! Real drivers, directly and through a pooler, and what an analyst needs beside them.
//!
//! Each program in `tests/clients` calls `wait` and prints the same report: the relations of schema
//! `n`, the columns of `n.c__all` with their types, its first row as psql would show it, and twelve
//! counts from one statement with bound parameters.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use alloy_primitives::{I256, keccak256};
use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;
use nuthatch_tests::{tools, wait_until};

use super::*;

const EVENT: &str = "All(address indexed who, int24 tick, uint56 at, int256 low, uint256 high, bool ok, bytes blob, string note, uint256[] list)";
const TYPES: [&str; 7] = ["bigint", "integer", "numeric", "boolean", "text", "jsonb", "timestamp with time zone"];
const BLOCKS: usize = 12;

#[test]
fn psql_reads_a_mount() {
    let served = Served::start();
    served.check(TYPES, || {
        let mut psql = served.psql();
        psql.stdin(File::open(project("tests/clients/psql.sql")).unwrap());
        psql
    });
}

#[test]
fn jdbc_reads_a_mount() {
    Served::start().check(["int8", "int4", "numeric", "bool", "text", "jsonb", "timestamptz"], || {
        let mut java = program(Path::new("java"));
        java.args(["-XX:TieredStopAtLevel=1", "--class-path"]).arg(tools().join("jdbc/postgresql.jar"));
        java.arg(project("tests/clients/Jdbc.java"));
        java
    });
}

#[test]
fn sqlalchemy_and_pandas_read_a_mount() {
    let types = TYPES.map(str::to_uppercase);
    Served::start().check(types.each_ref().map(String::as_str), || {
        let mut python = program(&tools().join("python/bin/python"));
        python.arg(project("tests/clients/dataframes.py"));
        python
    });
}

#[test]
fn node_postgres_reads_a_mount() {
    Served::start().check(TYPES, || {
        let mut node = program(Path::new("node"));
        node.env("NODE_PATH", tools().join("node/node_modules")).arg(project("tests/clients/node.cjs"));
        node
    });
}

#[test]
fn a_wait_keeps_its_pooled_connection_across_its_commits() {
    let served = Served::start();
    let pooled = |sql: &str| {
        let mut psql = served.psql();
        connect(psql.args(["--command", sql]), served.pooler_port);
        psql
    };
    let call = format!("CALL nuthatch.wait('n', block => {}, timeout => '60 s')", BLOCKS + 1);
    let mut waiter = pooled(&call).stderr(Stdio::piped()).spawn().unwrap();
    let mut notices = BufReader::new(waiter.stderr.take().unwrap()).lines().map_while(Result::ok);
    // A commit lies between any two reports of progress.
    let progress: Vec<_> = notices.by_ref().take(2).collect();
    let others = output(&mut pooled("SELECT max(block_number) FROM n.c__all"));
    served.chain.mine_empty(1);
    let last = notices.last();
    assert!(waiter.wait().unwrap().success(), "{progress:?} {last:?}");
    assert_eq!(others, [BLOCKS.to_string()]);
    assert_eq!(last, Some(format!("NOTICE:  n: 100%, block {}", BLOCKS + 1)));
}

#[test]
fn the_analysts_functions_are_exact_and_open_to_all() {
    let cluster = Cluster::start("");
    let mut db = cluster.db();
    db.run("CREATE ROLE anyone; SET ROLE anyone; SET search_path = nuthatch");
    let (max, weth) = (U256::MAX.to_string(), "0xC02aaA39b223FE8D0A0e5C4F27eAD9083C756Cc2");
    let transfer = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef";
    let cases = [
        (format!("scale({max}, 18)"), format!("{}.{}", &max[..60], &max[60..])),
        ("scale(-1, 255)".into(), format!("-0.{}1", "0".repeat(254))),
        ("scale(1500000, 6), scale(100, 0), scale(0.5, -2), scale(1, NULL)".into(), "1.5|100|50|NULL".into()),
        (format!("checksum(lower('{weth}')), checksum(upper('{weth}'))"), format!("{weth}|{weth}")),
        ("checksum(repeat('0', 40)), checksum(NULL)".into(), format!("{}|NULL", Address::ZERO)),
        ("hex_to_numeric('0x' || repeat('f', 64))".into(), max.clone()),
        ("hex_to_numeric('0x0'), hex_to_numeric('aBc')".into(), "0|2748".into()),
        ("keccak('Transfer(address,address,uint256)')".into(), transfer.into()),
        (r"keccak('\x00ff'::bytea)".into(), keccak256([0_u8, 0xff]).to_string()),
        // The first is how a stored string has the byte 0xff.
        (r"keccak(U&'\+10FEFF'), keccak('0xff')".into(), format!("{}|{}", keccak256([0xff_u8]), keccak256("0xff"))),
    ];
    for (calls, expected) in cases {
        assert_eq!(db.run(&format!("SELECT {calls}")), expected, "{calls}");
    }
    for text in ["''", "'0x'", "'0x0x1'", "'1_0'", "'-1'", "repeat('1', 65)", "repeat('é', 100000)"] {
        db.fails(&format!("SELECT hex_to_numeric({text})"), "is not a hex number");
    }
    for text in ["repeat('1', 39)", "repeat('1', 41)", "repeat('g', 40)"] {
        db.fails(&format!("SELECT checksum({text})"), "is not an address");
    }
    let pure = "SELECT count(*) FROM pg_proc WHERE pronamespace = 'nuthatch'::regnamespace
        AND proname IN ('scale', 'checksum', 'hex_to_numeric', 'keccak') AND provolatile = 'i' AND proparallel = 's'";
    assert_eq!(db.run(pure), "5");
}

#[test]
fn every_routine_and_view_explains_itself() {
    let cluster = Cluster::start("");
    let unexplained = cluster.db().run(
        "SELECT oid::regprocedure::text FROM pg_proc
        WHERE pronamespace = 'nuthatch'::regnamespace AND obj_description(oid, 'pg_proc') IS NULL
        UNION ALL
        SELECT oid::regclass::text FROM pg_class
        WHERE relnamespace = 'nuthatch'::regnamespace AND relkind = 'v' AND obj_description(oid, 'pg_class') IS NULL",
    );
    assert_eq!(unexplained, "", "these need a COMMENT");
}

#[test]
fn a_reader_gets_data_from_every_panel_of_the_dashboard() {
    let mut rig = Rig::indexed(Behaviour::default());
    let transfer = rig.workload.transfers(TOKEN, 1).remove(0);
    rig.chain.mine(&[Log { data: Vec::new(), ..transfer }]);
    rig.db.wait("t");
    rig.db.until("SELECT count(*) > 0 FROM nuthatch.segments", "t");
    rig.db.run("SET ROLE nuthatch_reader");
    let dashboard: Value = serde_json::from_slice(&std::fs::read(project("grafana/nuthatch.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(!panels.is_empty());
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let sql = text(&target["rawSql"]);
        assert!(rig.db.rows(sql).first().is_some_and(|row| row != "NULL"), "no data from {sql}");
    }
}

/// A server with the mount `n` and a PgBouncer before it, both open to `analyst` on loopback.
struct Served {
    pooler: Child,
    pooler_port: u16,
    port: u16,
    cluster: Cluster,
    chain: Chain,
    _endpoint: Endpoint,
}

impl Served {
    fn start() -> Self {
        let chain = Chain::new(CHAIN_ID);
        let logs = [event(account(1), U256::MAX), event(account(2), U256::MAX), event(account(1), !U256::ONE)];
        for _ in 0..BLOCKS {
            chain.mine(&logs);
        }
        let endpoint = chain.serve(Behaviour::default());

        // JDBC cannot use a Unix socket.
        let port = free_port();
        let cluster = Cluster::start(&format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\ntimezone = 'UTC'\nnuthatch.segment_rows = 10"
        ));
        let access = "local all all trust\nhost all analyst 127.0.0.1/32 trust\n";
        std::fs::write(cluster.path().join("data/pg_hba.conf"), access).unwrap();
        cluster.control("reload");
        let mut db = superuser(&cluster, port);
        db.run("CREATE EXTENSION nuthatch; CREATE ROLE analyst LOGIN IN ROLE nuthatch_reader");
        db.add_chain(&[&endpoint.url], 3);
        let view = "CREATE VIEW totals AS SELECT nuthatch.checksum(who), nuthatch.scale(sum(high), 18) FROM c__all GROUP BY who";
        db.mount("n", &NestFiles::dev().contract("c", TOKEN, &[EVENT]).file("views/totals.sql", view));
        db.wait("n");

        let pooler_port = free_port();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={port}\n[pgbouncer]\npool_mode = transaction\n\
            listen_addr = 127.0.0.1\nlisten_port = {pooler_port}\nunix_socket_dir =\n\
            auth_type = trust\nauth_file = users.txt\nignore_startup_parameters = extra_float_digits\n\
            server_reset_query_always = 1\n"
        );
        std::fs::write(cluster.path().join("pgbouncer.ini"), settings).unwrap();
        std::fs::write(cluster.path().join("users.txt"), "\"analyst\" \"\"\n").unwrap();
        let copy = cluster.import(&tools().join("pgbouncer")) + "/pgbouncer";
        let served = Self {
            pooler: cluster.command(&copy).args(["--quiet", "pgbouncer.ini"]).spawn().unwrap(),
            pooler_port,
            port,
            cluster,
            chain,
            _endpoint: endpoint,
        };
        wait_until("PgBouncer listens", || TcpStream::connect(("127.0.0.1", pooler_port)).is_ok());
        served
    }

    fn psql(&self) -> Command {
        let mut psql = self.cluster.command("psql");
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
        psql
    }

    /// Runs a client by both routes. `types` has its names for [`TYPES`].
    #[track_caller]
    fn check(&self, types: [&str; 7], client: impl Fn() -> Command) {
        let mut db = superuser(&self.cluster, self.port);
        let columns = db.rows(
            "SELECT attname, atttypid::regtype FROM pg_attribute WHERE attrelid = 'n.c__all'::regclass AND attnum > 0 ORDER BY attnum",
        );
        let columns = columns.iter().map(|column| {
            let (name, ty) = column.split_once('|').unwrap();
            format!("{name}|{}", types[TYPES.iter().position(|&known| known == ty).unwrap()])
        });
        let place = db.run(
            "SELECT block_number, block_timestamp, _seq, block_time, tx_index, log_index, block_hash, tx_hash, address
            FROM n.c__all ORDER BY _seq LIMIT 1",
        );
        let (who, low, high) = (account(1), I256::MIN, U256::MAX);
        let expected: Vec<_> = (["c__all", "totals"].map(String::from).into_iter().chain(columns))
            .chain([format!(r#"{place}|{who:#x}|-8388608|72057594037927935|{low}|{high}|t|0x00ff|né✓|["{high}"]"#)])
            .chain((1..=BLOCKS).map(|count| count.to_string()))
            .collect();

        let report = |route: &str, port: u16| {
            let mut client = client();
            client.env("ROUTE", route).env("ADDRESS", who.to_checksum(None)).env("AMOUNT", high.to_string());
            connect(&mut client, port);
            output(&mut client)
        };
        assert_eq!(report("pooled", self.pooler_port), expected, "through PgBouncer");
        // Left to itself, the planner might never choose the plan that does not know the parameters.
        db.run("ALTER ROLE analyst SET plan_cache_mode = force_generic_plan");
        assert_eq!(report("direct", self.port), expected);
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.pooler.kill();
        let _ = self.pooler.wait();
    }
}

fn event(who: Address, high: U256) -> Log {
    let (who, low, list, high) = (who.to_string(), I256::MIN.to_string(), format!("[{high}]"), high.to_string());
    Log::event(TOKEN, EVENT, &[&who, "-8388608", "72057594037927935", &low, &high, "true", "0x00ff", "né✓", &list])
}

fn superuser(cluster: &Cluster, port: u16) -> Db {
    Db::connect(&format!("{}:{port}", cluster.host()), "postgres").unwrap()
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A program that the caller's environment cannot send to another server.
fn program(path: &Path) -> Command {
    let mut command = Command::new(path);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
}

fn connect(client: &mut Command, port: u16) {
    client.env("PGHOST", "127.0.0.1").env("PGPORT", port.to_string()).env("PGUSER", "analyst");
    client.env("PGDATABASE", "postgres").env("LC_ALL", "C.UTF-8");
}

#[track_caller]
fn output(client: &mut Command) -> Vec<String> {
    let output = client.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect()
}
