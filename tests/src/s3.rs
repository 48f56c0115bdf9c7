//! A real S3 server, SeaweedFS, that listens only on loopback and can be killed, frozen or cut off.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::runtime::Runtime;

use crate::Cluster;

const IDENTITIES: &str = r#"{"identities": [{
    "name": "test", "credentials": [{"accessKey": "test", "secretKey": "secret"}], "actions": ["Admin", "Read", "Write", "List"]
}]}"#;

/// Each has a port for HTTP and the next one for gRPC.
const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];

/// It has the bucket `lake`.
pub struct S3 {
    first_port: u16,
    /// The port that clients are given: the server's own, or its relay's.
    port: u16,
    relay: Option<Runtime>,
    process: Child,
    folder: tempfile::TempDir,
}

impl S3 {
    /// A start can fail for good, as when another program takes one of its ports first.
    pub fn start() -> Self {
        let comes_up = |s3: &Self| {
            let began = std::time::Instant::now();
            let pauses = std::iter::repeat_with(|| std::thread::sleep(Duration::from_millis(100)));
            pauses.take_while(|()| began.elapsed().as_secs() < 40).any(|()| s3.is_ready())
        };
        std::iter::repeat_with(Self::launch).take(4).find(comes_up).expect("SeaweedFS starts")
    }

    fn launch() -> Self {
        let folder = tempfile::Builder::new().prefix("seaweedfs-").tempdir().expect("a temporary folder can be made");
        std::fs::write(folder.path().join("s3.json"), IDENTITIES).expect("it can be written");
        // These lie below the ports that the system hands out, so none is taken while the server is down.
        let is_free = |first: &u16| (*first..first + 9).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        let first_port = std::iter::repeat_with(|| 9 * fastrand::u16(1_400..3_500)).find(is_free).expect("it goes on");
        Self { first_port, port: first_port + 6, relay: None, process: spawn(folder.path(), first_port), folder }
    }

    /// One that is reached through a relay, for outages that end at once.
    pub fn relayed() -> Self {
        let mut s3 = Self::start();
        s3.port = s3.first_port + 8;
        s3.reconnect();
        s3
    }

    /// Breaks the relay's connections, and refuses new ones until [`S3::reconnect`].
    pub fn cut(&mut self) {
        drop(self.relay.take().expect("it is relayed"));
    }

    pub fn reconnect(&mut self) {
        self.relay = Some(relay(self.port, self.first_port + 6));
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }

    /// Starts it again after [`S3::kill`]. It soon serves reads, but takes no writes for 15 s.
    pub fn revive(&mut self) {
        self.process = spawn(self.folder.path(), self.first_port);
    }

    /// Runs `work` while connections are accepted and never answered.
    pub fn frozen(&self, work: impl FnOnce()) {
        // SAFETY: the process is our child, and has not been waited for.
        let signal = |signal| unsafe { libc::kill(self.process.id() as i32, signal) };
        signal(libc::SIGSTOP);
        work();
        signal(libc::SIGCONT);
    }

    /// Points a program at this server, and at no other that the environment may name.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let is_aws = |name: &OsString| name.to_string_lossy().starts_with("AWS_");
        for name in std::env::vars_os().map(|(name, _)| name).filter(is_aws) {
            command.env_remove(name);
        }
        command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.port)).envs([
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("NO_PROXY", "127.0.0.1"),
        ])
    }

    /// Kills a Postgres server, and starts it again with this server's address and keys.
    pub fn restart(&self, cluster: &Cluster) {
        let mut command = cluster.command("pg_ctl");
        command.args(["restart", "--mode=immediate", "--pgdata=data", "--log=log", "--wait"]);
        let output = self.configure(&mut command).output().expect("pg_ctl starts");
        assert!(output.status.success(), "the server did not start: {}", cluster.log());
    }

    pub fn has(&self, url: &str) -> bool {
        self.file("HEAD", url, "").expect("the server answers") == 200
    }

    pub fn overwrite(&self, url: &str, content: &str) {
        assert_eq!(self.file("PUT", url, content), Some(201));
    }

    pub fn await_ready(&self) {
        crate::wait_until("SeaweedFS takes writes", || self.is_ready());
    }

    fn is_ready(&self) -> bool {
        self.file("PUT", "s3://lake/ready", &"x".repeat(4096)) == Some(201)
            && request(self.first_port + 6, "HEAD", "/lake", "").is_some()
    }

    /// The filer has the same objects, and needs no signature.
    fn file(&self, method: &str, url: &str, body: &str) -> Option<u16> {
        request(self.first_port + 4, method, &url.replacen("s3://", "/buckets/", 1), body)
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.kill();
        for (service, port) in SERVICES.iter().zip((self.first_port + 1..).step_by(2)) {
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{port}.sock"));
        }
    }
}

fn spawn(folder: &std::path::Path, first_port: u16) -> Child {
    let mut command = Command::new(crate::tools().join("seaweedfs/bin/weed"));
    command.current_dir(folder).args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]);
    command.args(["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"]);
    command.args(["-volume.max=100", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"]);
    command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]);
    for (service, port) in SERVICES.iter().zip((first_port..).step_by(2)) {
        command.arg(format!("-{service}.port={port}")).arg(format!("-{service}.port.grpc={}", port + 1));
    }
    command.env("TMPDIR", folder).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().expect("SeaweedFS has been installed")
}

/// Passes connections on for as long as it lives.
fn relay(from: u16, to: u16) -> Runtime {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.expect("a runtime starts");
    let listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", from))).expect("the port is free");
    runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                if let Ok(mut server) = tokio::net::TcpStream::connect(("127.0.0.1", to)).await {
                    let _ = client.set_nodelay(true).and(server.set_nodelay(true));
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                }
            });
        }
    });
    runtime
}

/// The status of the answer, if there is one.
fn request(port: u16, method: &str, path: &str, body: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(10))).ok()?;
    let request = format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).ok()?;
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer).ok()?;
    answer.split(' ').nth(1)?.parse().ok()
}
