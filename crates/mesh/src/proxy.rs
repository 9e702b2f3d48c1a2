//! Opens a tunnel through an HTTP proxy.

use http::{Request, header::HOST};
use hyper::{client::conn::http1, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

#[derive(Clone, Debug)]
pub struct Proxy {
    pub address: String,
    /// These headers go with each CONNECT request.
    pub headers: Vec<(&'static str, String)>,
}

impl Proxy {
    /// Asks the proxy at the other end of `stream` for a tunnel to `target`.
    pub(crate) async fn tunnel(&self, stream: TcpStream, target: &str) -> anyhow::Result<TokioIo<Upgraded>> {
        let request = Request::connect(target).header(HOST, target);
        let request =
            self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        // The target may speak first. An upgrade keeps what has come in behind the proxy's answer.
        let upgrade = async move {
            let answer = sender.send_request(request.body(String::new())?).await?;
            anyhow::ensure!(answer.status().is_success(), "the proxy said {}", answer.status());
            Ok(TokioIo::new(hyper::upgrade::on(answer).await?))
        };
        let drive = async { Ok(connection.with_upgrades().await?) };
        tokio::try_join!(upgrade, drive).map(|(tunnel, ())| tunnel)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// Returns the request that a proxy with this answer gets, and what then comes out of the tunnel.
    async fn through(answer: &str) -> (String, anyhow::Result<String>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let serve = async {
            let (mut caller, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"\r\n\r\n") {
                request.push(caller.read_u8().await.unwrap());
            }
            caller.write_all(answer.as_bytes()).await.unwrap();
            String::from_utf8(request).unwrap()
        };
        let call = async {
            let (stream, mut text) = (TcpStream::connect(&address).await?, String::new());
            let proxy = Proxy { address, headers: vec![("weir-to", "b".into())] };
            proxy.tunnel(stream, "b:7704").await?.read_to_string(&mut text).await?;
            Ok(text)
        };
        tokio::join!(serve, call)
    }

    #[tokio::test]
    async fn what_comes_with_the_answer_is_kept_and_a_refusal_is_named() {
        let (request, text) = through("HTTP/1.1 200 OK\r\n\r\nhello").await;
        assert_eq!(request, "CONNECT b:7704 HTTP/1.1\r\nHost: b:7704\r\nWeir-To: b\r\n\r\n");
        assert_eq!(text.unwrap(), "hello");
        let refusal = through("HTTP/1.1 502 Bad Gateway\r\n\r\n").await.1.unwrap_err();
        assert_eq!(refusal.to_string(), "the proxy said 502 Bad Gateway");
    }
}
