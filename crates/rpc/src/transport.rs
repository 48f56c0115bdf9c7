//! Carries a request to an endpoint and its reply back, over HTTP or a WebSocket.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use crate::refusal::{Kind, Refusal};
use crate::{Access, Priority};

const USER_AGENT: &str = concat!("nuthatch/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// How many replies for history of more than a size may be in memory. The rest wait in their sockets,
/// so that many requests sent for empty blocks cost little if the blocks turn out full.
const LARGE_REPLIES: usize = 5;
pub(crate) const LARGE_BYTES: usize = 1 << 20;

/// If the others take longer than this, it is each connection that is slow, and waiting would risk a timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A subscription that is silent for this long is opened again.
const SUBSCRIPTION_SILENCE: Duration = Duration::from_secs(120);

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

pub(crate) enum Transport {
    Http(reqwest::Client, Arc<Semaphore>),
    /// Idle connections, and the next id. Each carries one request at a time, so replies need no sorting.
    Sockets(Mutex<Vec<Socket>>, AtomicUsize),
}

pub(crate) struct Response {
    pub status: u16,
    pub retry_after: Option<Duration>,
    pub body: Vec<u8>,
    /// How long it took to begin.
    pub delay: Duration,
    pub socket: Option<Box<Socket>>,
    _room: Option<OwnedSemaphorePermit>,
}

impl Transport {
    pub fn new(access: &Access) -> Result<Self, String> {
        if access.is_socket() {
            return Ok(Self::Sockets(Mutex::default(), 1.into()));
        }
        // A redirect would hand the key in the URL to another host. Over HTTP/2, a reply that is left
        // waiting would hold up the others on its connection.
        let mut client = reqwest::Client::builder()
            .http1_only()
            .user_agent(USER_AGENT)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        if access.url.scheme() == "http" {
            // Loading the system's certificates takes longer than a small backfill.
            client = client.tls_certs_only([]);
        }
        let client = client.build().map_err(|cause| unreachable(&cause).text)?;
        Ok(Self::Http(client, Arc::new(Semaphore::new(LARGE_REPLIES))))
    }

    /// On a socket no id is used twice, or a stray message would make each reply pass for the next one.
    pub fn ids(&self, calls: usize) -> Range<usize> {
        let first = if let Self::Sockets(_, next) = self { next.fetch_add(calls, Relaxed) } else { 1 };
        first..first + calls
    }

    pub async fn send(
        &self,
        access: &Access,
        request: String,
        priority: Priority,
        max_bytes: usize,
    ) -> Result<Response, Refusal> {
        match self {
            Self::Http(client, room) => {
                let post = client.post(access.url.clone()).header("content-type", "application/json");
                perform(post.body(request), max_bytes, (priority == Priority::History).then_some(room)).await
            }
            Self::Sockets(idle, _) => {
                let reused = idle.lock().expect("no holder panics").pop();
                let mut socket = match reused {
                    Some(socket) => socket,
                    None => connect(access).await?,
                };
                socket.send(Message::text(request)).await.map_err(|cause| unreachable(&cause))?;
                let (body, socket) = (receive(&mut socket).await?, Some(Box::new(socket)));
                let response =
                    Response { status: 200, retry_after: None, body, delay: Duration::ZERO, socket, _room: None };
                if response.body.len() > max_bytes { Err(too_large(max_bytes)) } else { Ok(response) }
            }
        }
    }

    /// Keeps the socket of a reply that has answered its request.
    pub fn reuse(&self, socket: Option<Box<Socket>>) {
        if let Self::Sockets(idle, _) = self {
            idle.lock().expect("no holder panics").extend(socket.map(|socket| *socket));
        }
    }
}

/// A large body waits for a permit from `room`, which the response holds.
pub(crate) async fn perform(
    request: reqwest::RequestBuilder,
    max_bytes: usize,
    mut room: Option<&Arc<Semaphore>>,
) -> Result<Response, Refusal> {
    let began = Instant::now();
    let failed = |cause: reqwest::Error| {
        // A connection that was made and then closed may be how the endpoint refuses a request.
        let kind = if cause.is_connect() { Kind::Unreachable } else { Kind::Transient };
        Refusal { kind, ..unreachable(&cause.without_url()) }
    };
    let mut response = request.send().await.map_err(failed)?;
    let retry_after = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.trim().parse().ok());
    let expected = response.content_length().unwrap_or(0) as usize;
    if expected > max_bytes {
        return Err(too_large(max_bytes));
    }
    let (mut body, delay, mut _room) = (Vec::new(), began.elapsed(), None);
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        let length = expected.max(body.len() + chunk.len());
        if length > max_bytes {
            return Err(too_large(max_bytes));
        }
        if let Some(room) = room.take_if(|_| length > LARGE_BYTES) {
            _room = timeout(LONGEST_WAIT, room.clone().acquire_owned()).await.ok().and_then(Result::ok);
        }
        body.reserve(length - body.len());
        body.extend_from_slice(&chunk);
    }
    let (status, retry_after) = (response.status().as_u16(), retry_after.map(Duration::from_secs));
    Ok(Response { status, retry_after, body, delay, socket: None, _room })
}

async fn connect(access: &Access) -> Result<Socket, Refusal> {
    use tungstenite::client::IntoClientRequest;
    let mut request = access.url.as_str().into_client_request().map_err(|cause| unreachable(&cause))?;
    request.headers_mut().insert("user-agent", USER_AGENT.parse().expect("the agent is plain text"));
    let limit = Some(MAX_MESSAGE_BYTES);
    let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
    match tokio_tungstenite::connect_async_with_config(request, Some(config), true).await {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::Error::Http(response)) => {
            let body = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
            Err(Refusal::read(response.status().as_u16(), &body.into()))
        }
        Err(cause) => Err(unreachable(&cause)),
    }
}

async fn receive(socket: &mut Socket) -> Result<Vec<u8>, Refusal> {
    loop {
        match socket.next().await {
            Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => return Ok(message.into_data().into()),
            Some(Ok(_)) => {}
            Some(Err(tungstenite::Error::Capacity(_))) => return Err(too_large(MAX_MESSAGE_BYTES)),
            Some(Err(cause)) => return Err(Refusal { kind: Kind::Transient, ..unreachable(&cause) }),
            None => return Err(Refusal::new(Kind::Transient, "the connection was closed")),
        }
    }
}

/// Notifies `woken` of each new head. What a notice says is never used, so it need not be checked.
pub(crate) async fn watch_heads(access: &Access, woken: &Notify) {
    const SUBSCRIBE: &str = r#"{"jsonrpc":"2.0","id":1,"method":"eth_subscribe","params":["newHeads"]}"#;
    loop {
        if let Ok(Ok(mut socket)) = timeout(CONNECT_TIMEOUT, connect(access)).await
            && socket.send(Message::text(SUBSCRIBE)).await.is_ok()
        {
            while let Ok(Ok(_)) = timeout(SUBSCRIPTION_SILENCE, receive(&mut socket)).await {
                woken.notify_one();
            }
        }
        sleep(CONNECT_TIMEOUT).await;
    }
}

fn too_large(max_bytes: usize) -> Refusal {
    Refusal::new(Kind::TooManyResults, format!("the reply is larger than {} MB", max_bytes >> 20))
}

fn unreachable(cause: &(dyn std::error::Error + 'static)) -> Refusal {
    let causes = std::iter::successors(Some(cause), |cause| cause.source());
    Refusal::new(Kind::Unreachable, causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}
