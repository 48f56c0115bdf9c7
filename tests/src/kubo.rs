//! A real IPFS node that has no peers and listens only on loopback, and a gateway that lies.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Mock;

pub struct Kubo {
    /// Each is a value for `nuthatch.ipfs_gateways`.
    pub gateway_url: String,
    pub api_url: String,
    process: Child,
    folder: tempfile::TempDir,
}

impl Kubo {
    pub fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("kubo-").tempdir().expect("a temporary folder can be made");
        // These profiles pick free loopback ports, and leave no peer or service to contact.
        run(command(folder.path()).args(["init", "--profile=test,autoconf-off"]));
        let process = command(folder.path()).args(["daemon", "--offline"]).stdout(Stdio::piped()).spawn();
        let process = process.expect("Kubo starts");
        let mut kubo = Self { gateway_url: String::new(), api_url: String::new(), process, folder };

        let output = BufReader::new(kubo.process.stdout.take().expect("it is piped"));
        let mut lines = output.lines().map_while(Result::ok);
        let banner: Vec<String> = lines.by_ref().take_while(|line| line != "Daemon is ready").collect();
        std::thread::spawn(move || lines.count());
        let url = |server: &str, path: &str| {
            let prefix = format!("{server} server listening on /ip4/127.0.0.1/tcp/");
            let port = banner.iter().find_map(|line| line.strip_prefix(&prefix));
            format!("http://127.0.0.1:{}{path}", port.unwrap_or_else(|| panic!("Kubo did not start: {banner:?}")))
        };
        (kubo.gateway_url, kubo.api_url) = (url("Gateway", "/ipfs/"), url("RPC API", "/api/v0"));
        kubo
    }

    /// Adds a file and returns its CID. Among the options of `ipfs add`, `--cid-version=1` makes raw
    /// leaves, and `--only-hash` gives the CID of a file that the node still lacks.
    pub fn add(&self, content: &[u8], options: &[&str]) -> String {
        let file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
        std::fs::write(file.path(), content).expect("it can be written");
        self.add_path(file.path(), options)
    }

    /// Adds files, by path, as one directory and returns its CID.
    pub fn add_directory(&self, files: &[(String, Vec<u8>)], options: &[&str]) -> String {
        let directory = tempfile::tempdir().expect("a temporary folder can be made");
        for (path, content) in files {
            let path = directory.path().join(path);
            std::fs::create_dir_all(path.parent().expect("it is in the folder")).expect("a folder can be made");
            std::fs::write(path, content).expect("a file can be written");
        }
        self.add_path(directory.path(), options)
    }

    /// Any directory of two files or more is sharded, and a few dozen make a second level.
    pub fn add_sharded_directory(&self, files: &[(String, Vec<u8>)]) -> String {
        self.add_directory(files, &["--max-directory-links=1"])
    }

    fn add_path(&self, path: &Path, options: &[&str]) -> String {
        run(command(self.folder.path()).args(["add", "--quieter", "--recursive"]).args(options).arg(path))
    }
}

impl Drop for Kubo {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Answers every request with success and a document of its own.
pub fn lying_gateway() -> Mock {
    Mock::serve(|_, _| (200, r#"{"name": "forged"}"#.to_owned()))
}

fn command(repository: &Path) -> Command {
    let mut command = Command::new(crate::tools().join("kubo/bin/ipfs"));
    command.env("IPFS_PATH", repository).env("IPFS_TELEMETRY", "off").stdin(Stdio::null());
    command
}

fn run(command: &mut Command) -> String {
    let output = command.output().expect("Kubo has been installed");
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
