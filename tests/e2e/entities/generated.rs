//! Generated entities against their own `SELECT`, run by Postgres over heap copies.

use fastrand::Rng;
use nuthatch_devchain::workload::TRANSFER;

use super::*;

/// Writes queries whose columns are `k text, g bigint, v numeric`.
struct Generator {
    rng: Rng,
    entities: usize,
}

impl Generator {
    fn pick(&mut self, choices: &[&str]) -> String {
        choices[self.rng.usize(..choices.len())].to_owned()
    }

    fn number(&mut self) -> String {
        self.pick(&[
            "v",
            "v",
            "-v",
            "v * g - 7",
            "v / 3",
            "v / nullif(g - 2, 0)",
            "CASE WHEN g <> 1 THEN v % (g - 1) ELSE 0.5 END",
            "v / 1e18 * 1.25",
            "round(v / 7, 2)",
            "trunc(v, -2)",
            "div(v, 9) + floor(v / -4) + ceil(v * 0.1)",
            "abs(v - 500)",
            "greatest(v, g, NULL)",
            "coalesce(v, g / 2)",
            "(v % 1000)::numeric(6, 1)",
            "((v % 99)::int / -4)::text::numeric",
            "CASE g WHEN 1 THEN v WHEN 2 THEN NULL ELSE 1 / (abs(v) + 0.003) END",
        ])
    }

    fn condition(&mut self) -> String {
        let holder = format!("k IN ('{}', '{}')", account(1), account(2));
        self.pick(&[
            &holder,
            "v > 300",
            "g % 2 = 0 OR v IS NULL",
            "g NOT IN (1, 3)",
            "(v < 1e30) IS NOT FALSE",
            "g IS DISTINCT FROM 2",
            "g = 0 OR v / g BETWEEN 10.5 AND 1e60",
        ])
    }

    fn aggregate(&mut self) -> String {
        let (number, condition) = (self.number(), self.condition());
        // Of equal numbers at several scales, Postgres may pick any.
        let call = self.pick(&[
            "sum(#)",
            "sum(#)",
            "avg(#)",
            "count(*)",
            "count(#)",
            "count(DISTINCT #)",
            "min(round(#, 3))",
            "max(round(#, 3))",
            "sum(DISTINCT round(#))",
            "avg(g)",
            "bool_and(# > 5)",
            "bool_or(# > 900)",
            "count(DISTINCT k || g::text)",
            "sum(# - (SELECT count(*) FROM other__transfer))",
        ]);
        let filter = if self.rng.bool() { String::new() } else { format!(" FILTER (WHERE {condition})") };
        let cast = if call.starts_with("bool") { "::int::numeric" } else { "::numeric" };
        format!("({}{filter}){cast}", call.replace('#', &number))
    }

    fn rows(&mut self, depth: u32) -> String {
        if depth == 0 {
            if self.entities > 0 && self.rng.u8(..5) == 0 {
                return format!("SELECT * FROM e{}", self.rng.usize(..self.entities));
            }
            let period = self.pick(&["minute", "hour", "day", "week", "month", "quarter", "year"]);
            let time = format!(
                "(date_trunc('{period}', block_time) = block_time::date)::int + (date_trunc('{period}', to_timestamp(block_timestamp * 3)) > '2130-02-03')::int"
            );
            let (k, g, table) = (
                self.pick(&["\"to\"", "\"from\"", "nullif(\"to\", \"from\")"]),
                self.pick(&["block_number % 5", "log_index", "nullif(_seq % 4, 3)", &time]),
                self.pick(&["token", "other"]),
            );
            return format!("SELECT {k} AS k, ({g})::bigint AS g, value AS v FROM {table}__transfer");
        }
        let (a, b) = (self.rows(depth - 1), self.rows(self.rng.clone().u32(..depth)));
        let (number, condition, aggregate, other) =
            (self.number(), self.condition(), self.aggregate(), self.aggregate());
        let few = format!("SELECT k, g, {aggregate} AS v FROM ({b}) b GROUP BY k, g");
        match self.rng.u8(..12) {
            0 => format!("SELECT k, g, {number} AS v FROM ({a}) a WHERE {condition}"),
            1 => format!("({a}) UNION ALL ({b})"),
            2 => format!(
                "SELECT k, max(g) AS g, {aggregate} AS v FROM ({a}) a GROUP BY k HAVING {other} IS DISTINCT FROM 2"
            ),
            3 => format!(
                "SELECT a.k, b.g, a.v + b.v AS v FROM ({a}) a {} JOIN ({few}) b ON a.k = b.k AND a.g = b.g{}",
                self.pick(&["", "LEFT", "RIGHT"]),
                self.pick(&["", " AND a.v > b.v", " AND a.g > 1"])
            ),
            4 => format!("SELECT DISTINCT k, g, round(v % 3) AS v FROM ({a}) a"),
            5 => format!(
                "SELECT DISTINCT ON (k) k, g, round(v, 2) AS v FROM ({a}) a ORDER BY k, g {}, round(v, 2) {}",
                self.pick(&["", "DESC", "NULLS FIRST"]),
                self.pick(&["", "DESC NULLS LAST"])
            ),
            6 => format!(
                "SELECT * FROM ({a}) a WHERE {} EXISTS (SELECT FROM ({few}) b WHERE b.k = a.k AND b.g > a.g)",
                self.pick(&["", "NOT"])
            ),
            7 => format!(
                "SELECT k, g, v - (SELECT {aggregate} FROM ({b}) b) AS v FROM ({a}) a WHERE k IN (SELECT k FROM ({b}) b WHERE {condition})"
            ),
            8 => format!(
                "WITH w AS ({few}) SELECT k, g, x.v - coalesce(z.v, 0) AS v FROM w x JOIN w y USING (k, g) LEFT JOIN w z USING (k, g)"
            ),
            9 => format!("SELECT a.k, a.g, b.v FROM ({a}) a, ({few}) b WHERE b.k = a.k AND b.g = a.g + 1"),
            10 => format!("(SELECT k, g, round(v) AS v FROM ({a}) a) UNION (SELECT k, g, round(v) FROM ({b}) b)"),
            _ => {
                // Another entity's key may be a constant, and so is not known to sort as hex does.
                let collation = if a.contains("FROM e") { " COLLATE \"C\"" } else { "" };
                format!("SELECT min(k{collation}) AS k, count(*) AS g, {aggregate} AS v FROM ({a}) a WHERE {condition}")
            }
        }
    }

    fn entity(&mut self) -> String {
        let (depth, aggregate) = (self.rng.u32(..4), self.aggregate());
        let (rows, number, key) = (self.rows(depth), self.number(), "coalesce(k, '0x') AS k, coalesce(g, -1) AS g");
        let events = "(SELECT \"to\" AS k, _seq AS g, value AS v FROM token__transfer) r";
        let sql = match self.rng.u8(..8) {
            0 => format!("SELECT k, g, {number} AS v FROM {events} WHERE {}", self.condition()),
            1 => format!("SELECT DISTINCT ON (1, 2) {key}, round(v, 2) AS v FROM ({rows}) r ORDER BY 1, 2, 3"),
            2 => format!(
                "SELECT k, g, v + w AS v FROM {events} LEFT JOIN (SELECT k, {aggregate} AS w FROM ({rows}) r GROUP BY 1) t USING (k)"
            ),
            _ => format!("SELECT {key}, {aggregate} AS v FROM ({rows}) r GROUP BY 1, 2"),
        };
        self.entities += 1;
        sql
    }

    fn block(&mut self, workload: &mut Workload) -> Vec<Log> {
        let mut logs = [TOKEN, account(99)].map(|token| workload.transfers(token, self.rng.usize(..3))).concat();
        for log in &mut logs {
            log.topics[1..].iter_mut().for_each(|holder| *holder = account(self.rng.u64(..6)).into_word());
            let value = if self.rng.u8(..20) == 0 {
                U256::MAX >> self.rng.usize(..140)
            } else {
                U256::from(self.rng.u32(..1000))
            };
            log.data = value.to_be_bytes_vec();
        }
        logs
    }
}

/// Compares under one snapshot, whatever the mount's state.
#[track_caller]
fn assert_in_step(db: &mut Db, entities: &[String]) {
    db.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL timezone = 'UTC'; SET LOCAL jit = off");
    db.run("CREATE TEMP TABLE token__transfer AS TABLE t.token__transfer; CREATE TEMP TABLE other__transfer AS TABLE t.other__transfer");
    let has_begun = db.run("SELECT indexed_block IS NOT NULL FROM nuthatch.status") == "t";
    for (i, sql) in entities.iter().enumerate().filter(|_| has_begun) {
        let lowered = [1, 2]
            .iter()
            .fold(sql.clone(), |sql, &n| sql.replace(&account(n).to_string(), &format!("{:#x}", account(n))));
        db.run(&format!("CREATE TEMP TABLE e{i} AS {lowered}"));
        assert_eq!(
            db.rows(&format!("TABLE t.e{i} ORDER BY 1, 2")),
            db.rows(&format!("TABLE e{i} ORDER BY 1, 2")),
            "e{i}: {sql}"
        );
    }
    db.run("ROLLBACK");
}

#[test]
fn generated_entities_equal_their_select_through_reorgs_and_kills() {
    for seed in seeds(6) {
        println!("seed {seed}");
        let mut rig = Rig::with(
            Chain::new(CHAIN_ID),
            Behaviour::default(),
            "nuthatch.segment_rows = 20\ntimezone = 'Asia/Kolkata'\nfsync = off",
        );
        let mut generator = Generator { rng: Rng::with_seed(seed), entities: 0 };
        let entities: Vec<_> = (0..10).map(|_| generator.entity()).collect();
        let nest = NestFiles::token().contract("other", account(99), &[TRANSFER]);
        let nest = entities
            .iter()
            .enumerate()
            .rev()
            .fold(nest, |nest, (i, sql)| nest.entity(&format!("e{i}"), "['k', 'g']", sql));
        (0..seed % 2 * 60).for_each(|_| _ = rig.chain.mine(&generator.block(&mut rig.workload)));
        rig.db.mount("t", &nest);
        let mut highest = 0;
        for _ in 0..24 {
            let blocks: Vec<_> = (0..generator.rng.usize(1..8)).map(|_| generator.block(&mut rig.workload)).collect();
            let depth = generator.rng.usize(..=blocks.len()).min(rig.chain.head() as usize);
            rig.chain.reorg(depth as u64, &blocks);
            highest = highest.max(rig.chain.head());
            match generator.rng.u8(..12) {
                0 => drop(rig.db.run("SELECT pg_terminate_backend(pid) FROM nuthatch.cursors")),
                1 => {
                    rig.cluster.crash();
                    rig.db = rig.cluster.db();
                }
                2 => drop(rig.db.run(&format!("SELECT nuthatch.rewind('dev', {})", generator.rng.u64(..=highest)))),
                3..6 => {}
                _ => rig.db.wait("t"),
            }
            assert_in_step(&mut rig.db, &entities);
        }
        rig.check("t");
        assert_in_step(&mut rig.db, &entities);
    }
}
