//! A private server in a temporary folder, reachable only through a socket there.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Db;

/// Postgres refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Cluster {
    folder: tempfile::TempDir,
}

impl Cluster {
    /// A server with the extension preloaded, and more settings as lines of `postgresql.conf`.
    pub fn start(settings: &str) -> Self {
        Self::initialised().launch(&format!("shared_preload_libraries = nuthatch\n{settings}"))
    }

    fn initialised() -> Self {
        let cluster = Self::empty();
        cluster.run(
            "initdb",
            &["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C.UTF-8", "data"],
        );
        cluster
    }

    /// A streaming standby of this server.
    pub fn standby(&self) -> Self {
        self.backup().launch("")
    }

    /// A base backup, which becomes a standby if it is launched as it is.
    pub fn backup(&self) -> Self {
        let backup = Self::empty();
        backup.run(
            "pg_basebackup",
            &["--host", &self.host(), "--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"],
        );
        backup
    }

    /// Stops this server, and starts one that `pg_upgrade` has made of it.
    pub fn upgrade(&self) -> Self {
        self.control("stop");
        let (new, programs) = (Self::initialised(), get_bindir().display().to_string());
        let (old, preload) = (format!("{}/data", self.host()), "-c shared_preload_libraries=nuthatch");
        new.run(
            "pg_upgrade",
            &["-b", &programs, "-B", &programs, "-d", &old, "-D", "data", "-O", preload, "--no-sync"],
        );
        new.launch("shared_preload_libraries = nuthatch")
    }

    /// A stopped server whose data directory is `data` in a tar archive.
    pub fn unpack(archive: &Path) -> Self {
        let cluster = Self::empty();
        let mut tar = cluster.as_owner(Command::new("tar"));
        tar.args(["--extract", "--xz", "--file=-"])
            .stdin(std::fs::File::open(archive).expect("the archive can be read"));
        assert!(tar.status().is_ok_and(|status| status.success()));
        cluster
    }

    fn empty() -> Self {
        let folder = tempfile::Builder::new().prefix("nuthatch-").tempdir().expect("a temporary folder can be made");
        if is_root() {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).expect("root can give a folder away");
        }
        Self { folder }
    }

    pub fn launch(self, settings: &str) -> Self {
        let file = self.path().join("data/postgresql.conf");
        let services =
            ["sourcify", "etherscan", "blockscout"].map(|name| format!("nuthatch.{name}_url = ''\n")).concat();
        let own = format!(
            "listen_addresses = ''\nunix_socket_directories = '{}'\n{services}nuthatch.ipfs_gateways = 'http://127.0.0.1:1/ipfs/'\n{settings}\n",
            self.host()
        );
        std::fs::write(&file, std::fs::read_to_string(&file).expect("there is a configuration") + &own)
            .expect("it can be written");
        self.control("start");
        self
    }

    /// Flushes the new server's files, which would otherwise delay the first commits that are timed.
    pub fn settle(&self) {
        assert!(Command::new("sync").arg("-f").arg(self.path()).status().is_ok_and(|status| status.success()));
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn host(&self) -> String {
        self.path().display().to_string()
    }

    pub fn connect(&self, database: &str) -> Db {
        let mut db = None;
        crate::wait_until("the server accepts connections", || {
            db = Db::connect(&self.host(), database).ok();
            db.is_some()
        });
        db.expect("it has connected")
    }

    /// A connection to the default database, in which the extension has been created.
    pub fn db(&self) -> Db {
        let mut db = self.connect("postgres");
        db.run("CREATE EXTENSION IF NOT EXISTS nuthatch");
        db
    }

    /// Runs an action of `pg_ctl`, such as `restart`.
    pub fn control(&self, action: &str) {
        self.run("pg_ctl", &[action, "--pgdata=data", "--log=log", "--wait", "--timeout=20"]);
    }

    /// Kills every process, and starts the server again.
    pub fn crash(&self) {
        self.run("pg_ctl", &["restart", "--mode=immediate", "--pgdata=data", "--log=log", "--wait"]);
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path().join("log")).unwrap_or_default()).into_owned()
    }

    /// One of Postgres's programs, set to connect to this server.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.as_owner(Command::new(get_bindir().join(program)));
        command.env("PGHOST", self.host()).env("PGUSER", "postgres").env("PGDATABASE", "postgres");
        command.env("HOME", self.path()).env_remove("PGPORT").env_remove("RUST_BACKTRACE");
        command
    }

    /// Makes `command` run in this server's directory, as the user who owns that.
    fn as_owner(&self, mut command: Command) -> Command {
        command.current_dir(self.path());
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Returns the standard output of `program`, which must succeed.
    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output().expect("the program starts");
        assert!(
            output.status.success(),
            "{program} failed: {}{}\n{}",
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr),
            self.log()
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Copies a folder to where the server can read it, and returns the path of the copy.
    pub fn import(&self, folder: &Path) -> String {
        let copy = self.path().join(folder.file_name().expect("a folder has a name"));
        assert!(Command::new("cp").arg("-R").arg(folder).arg(&copy).status().is_ok_and(|status| status.success()));
        assert!(
            Command::new("chmod").args(["-R", "u+w,a+rX"]).arg(&copy).status().is_ok_and(|status| status.success())
        );
        copy.display().to_string()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("the server's log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(1500))..]);
        }
        let _ = self.command("pg_ctl").args(["stop", "--pgdata=data", "--mode=immediate"]).output();
    }
}

fn get_bindir() -> PathBuf {
    std::env::var_os("NUTHATCH_BINDIR").expect("run this through make, which stages a server").into()
}

fn is_root() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() == 0 }
}
