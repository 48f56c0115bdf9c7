//! Sends a guest's `wasi:http` requests, to the hosts that it was granted and to no others.

use http::{Method, Request, Response};
use http_body_util::{BodyExt, Limited};
use reqwest::{Client, Url};
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use crate::limits::{REQUEST_BYTES, REQUEST_TIME, RESPONSE_BYTES};

type Io = Box<dyn Future<Output = Result<(), Error>> + Send>;

/// Its connections belong to the runtime on which they were made.
#[derive(Default)]
pub struct Web {
    hosts: Vec<String>,
    plain: Option<Client>,
    secure: Option<Client>,
}

impl Web {
    pub fn new(hosts: &[String]) -> Self {
        Self { hosts: hosts.to_vec(), ..Self::default() }
    }

    /// A bare host does not grant its other ports, where quite different services may listen.
    fn grants(&self, url: &Url) -> bool {
        let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) else { return false };
        let with_port = format!("{host}:{port}");
        self.hosts.iter().any(|granted| {
            granted.eq_ignore_ascii_case(&with_port) || (url.port().is_none() && granted.eq_ignore_ascii_case(host))
        })
    }

    /// The URL that is checked is the one that is sent, so no two parsers can disagree about it.
    fn route(&mut self, request: &Request<WasiBody>) -> Result<(Client, Url), Error> {
        let url = Url::parse(&request.uri().to_string()).map_err(|_| Error::HttpRequestUriInvalid)?;
        if !self.grants(&url) || request.method() == Method::CONNECT {
            return Err(Error::HttpRequestDenied);
        }
        let plain = url.scheme() == "http";
        let slot = if plain { &mut self.plain } else { &mut self.secure };
        if let Some(client) = slot {
            return Ok((client.clone(), url));
        }
        // A guest that follows a redirect itself is checked again.
        let mut client = Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(REQUEST_TIME);
        if plain {
            // The system's certificates are slow to load.
            client = client.tls_certs_only([]);
        }
        let client = client.build().map_err(|_| Error::ConfigurationError)?;
        Ok((slot.insert(client).clone(), url))
    }
}

impl WasiHttpHooks for Web {
    fn set_host_header(&mut self) -> bool {
        false
    }

    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        _: Option<RequestOptions>,
        _: Io,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Io), Error>> + Send> {
        let route = self.route(&request);
        Box::new(send(route, request))
    }
}

async fn send(
    route: Result<(Client, Url), Error>,
    request: Request<WasiBody>,
) -> Result<(Response<WasiBody>, Io), Error> {
    let (client, url) = route?;
    let (head, body) = request.into_parts();
    let body = Limited::new(body, REQUEST_BYTES).collect().await.map_err(|_| Error::HttpRequestBodySize(None))?;
    let request = client.request(head.method, url).headers(head.headers).body(body.to_bytes());
    let response = request.send().await.map_err(|cause| match cause {
        _ if cause.is_timeout() => Error::HttpResponseTimeout,
        _ if cause.is_connect() => Error::ConnectionRefused,
        _ => Error::HttpProtocolError,
    })?;
    let finished: Io = Box::new(std::future::ready(Ok::<(), Error>(())));
    Ok((Response::<reqwest::Body>::from(response).map(capped), finished))
}

fn capped(body: reqwest::Body) -> WasiBody {
    Limited::new(body, RESPONSE_BYTES).map_err(|_| Error::HttpResponseIncomplete).boxed_unsync()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_the_named_host_and_port_are_granted() {
        let web = Web::new(&["Labels.example".to_owned(), "other.example:8080".to_owned()]);
        for (url, granted) in [
            ("https://labels.example/a", true),
            ("http://other.example:8080/", true),
            ("https://labels.example:8080/", false),
            ("https://other.example/", false),
            ("https://sub.labels.example/", false),
            ("https://labels.example@third.example/", false),
        ] {
            assert_eq!(web.grants(&Url::parse(url).unwrap()), granted, "{url}");
        }
    }

    #[tokio::test]
    async fn a_redirect_is_left_to_the_guest() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            assert!(BufReader::new(&stream).lines().any(|line| line.unwrap().is_empty()));
            stream.write_all(b"HTTP/1.1 302 Found\r\nlocation: /next\r\ncontent-length: 2\r\n\r\nhi").unwrap();
        });
        let get = |hosts: &[String]| {
            let request = Request::get(format!("http://{host}/")).body(capped("".into())).unwrap();
            send(Web::new(hosts).route(&request), request)
        };
        assert!(matches!(get(&[]).await, Err(Error::HttpRequestDenied)));
        let (response, _) = get(std::slice::from_ref(&host)).await.unwrap();
        assert_eq!(response.status(), 302);
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), "hi");
        server.join().unwrap();
    }
}
