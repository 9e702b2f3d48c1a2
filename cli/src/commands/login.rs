//! `login`, `logout` and `whoami`.

use std::{collections::HashMap, io::BufRead, process::Stdio, time::Duration};

use anyhow::Context;
use openidconnect::PkceCodeChallenge;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use weir_control::rights::describe_grant;
use weir_mesh::Dialer;
use weir_proto::v1::{self as pb, access_service_client::AccessServiceClient};

use super::access::grant_json;
use crate::common::{
    client, logins,
    output::{self, Failure, Outcome, Report},
};

const SIGN_IN_WAIT: Duration = Duration::from_secs(600);
const PAGE: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nGo back to the terminal.\n";

#[derive(clap::Args)]
pub struct Login {
    /// Only print the address to open
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    client: client::Args,
}

/// Passes on what a browser asks this port for.
async fn listen(mut socket: TcpStream, urls: mpsc::Sender<String>) -> std::io::Result<()> {
    let (mut lines, mut first) = (BufReader::new((&mut socket).take(1 << 16)).lines(), None);
    while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
        first.get_or_insert(line);
    }
    socket.write_all(PAGE.as_bytes()).await?;
    let _ = urls.send(first.unwrap_or_default().split(' ').nth(1).unwrap_or_default().to_owned()).await;
    Ok(())
}

/// Waits for the redirect with this state, and returns its fields. On another machine than the browser's, the user
/// pastes its address.
async fn redirect(listener: TcpListener, state: &str) -> HashMap<String, String> {
    let (urls, mut arrived) = mpsc::channel(1);
    let pasted = urls.clone();
    std::thread::spawn(move || {
        std::io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| pasted.blocking_send(line))
    });
    loop {
        tokio::select! {
            Ok((socket, _)) = listener.accept() => drop(tokio::spawn(listen(socket, urls.clone()))),
            Some(url) = arrived.recv() => {
                let query = url.trim().split_once('?').unwrap_or_default().1;
                let fields: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
                if fields.get("state").is_some_and(|own| own == state) {
                    return fields;
                }
            }
        }
    }
}

impl Login {
    pub async fn run(self, server: &str) -> Outcome {
        let authorities_pem = self.client.authorities(server)?;
        let channel = Dialer::visit(server, Some(&authorities_pem))?;
        let sign_in = |request: pb::SignInRequest| {
            channel.until_answered(move |own| {
                let request = request.clone();
                async { AccessServiceClient::new(own).sign_in(request).await }
            })
        };
        // An empty request finds an analyzer that answers, and whether it has a provider.
        sign_in(Default::default())
            .await
            .err()
            .filter(|own| own.code() != tonic::Code::Unauthenticated)
            .map_or(Ok(()), Err)?;
        let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
        let (port, (challenge, verifier)) =
            (listener.local_addr().context("it has no port")?.port(), PkceCodeChallenge::new_random_sha256());
        let url = format!("https://{}/login?port={port}&challenge={}", channel.address(), challenge.as_str());
        output::note(&format!(
            "Open this address, and sign in:\n\n  {url}\n\nIf the browser is on another machine, paste the address that it ends at here."
        ));
        if !self.no_browser {
            let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
            let _ = tokio::process::Command::new(opener)
                .arg(&url)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn();
        }
        let fields =
            tokio::time::timeout(SIGN_IN_WAIT, redirect(listener, &format!("{port}.{}", challenge.as_str())))
                .await;
        let mut fields =
            fields.map_err(|_| Failure::Failed("nobody has signed in within ten minutes".to_owned()))?;
        let Some(code) = fields.remove("code") else {
            let [error, why] =
                ["error", "error_description"].map(|name| fields.remove(name).unwrap_or_default());
            return Err(Failure::Failed(format!("the provider refused: {error} {why}")));
        };
        // The first connection has been closed by now, or is about to be, since it has shown no token.
        channel.reconnect();
        let pb::SignInResponse { secret, token } =
            sign_in(pb::SignInRequest { code, verifier: verifier.into_secret() }).await?.into_inner();
        logins::keep(logins::Login { server: server.to_owned(), authorities_pem, token: secret })?;
        let pb::AccessToken { name, groups, expires_at, .. } = token.unwrap_or_default();
        let expires_at = expires_at.unwrap_or_default().to_string();
        Report::done(
            format!("{name} is signed in until {expires_at}"),
            json!({"name": name, "groups": groups, "expires_at": expires_at}),
        )
    }
}

pub async fn logout(server: &str) -> Outcome {
    let Some(login) = logins::find(server)?.filter(|login| !login.token.is_empty()) else {
        return Report::done(format!("nobody is signed in at {server}"), json!({"signed_out": false}));
    };
    let channel = Dialer::visit(server, Some(&login.authorities_pem))?
        .with_token(&login.token)
        .map_err(anyhow::Error::from)?;
    let answer = channel
        .until_answered(|own| async { AccessServiceClient::new(own).sign_out(pb::SignOutRequest {}).await })
        .await;
    logins::keep(logins::Login { token: String::new(), ..login })?;
    let text = match answer.err().filter(|status| status.code() != tonic::Code::Unauthenticated) {
        None => "signed out".to_owned(),
        Some(status) => format!(
            "the token is gone from this machine, but works until it expires: {}",
            weir_mesh::describe(&status)
        ),
    };
    Report::done(text, json!({"signed_out": true}))
}

pub async fn whoami(client: client::Args, server: &str) -> Outcome {
    let pb::GetIdentityResponse { name, grants, expires_at, .. } =
        client.access(server).await?.get_identity(pb::GetIdentityRequest {}).await?.into_inner();
    let expires_at = expires_at.map(|time| time.to_string());
    let until = expires_at.as_ref().map(|time| format!(", until {time}")).unwrap_or_default();
    let roles: String = grants.iter().map(|grant| format!("\n  {}", describe_grant(grant))).collect();
    let grants: Value = grants.iter().map(grant_json).collect();
    Report::done(
        format!("{name}{until}{roles}"),
        json!({"name": name, "grants": grants, "expires_at": expires_at}),
    )
}
