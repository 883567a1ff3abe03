//! A body that can be read up to a limit, and still be passed on whole.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

/// The body of the requests and responses that come out of the layer.
#[derive(Default)]
pub struct Body {
    /// What has been read ahead: the data, and then the trailers or an error.
    data: BytesMut,
    ending: VecDeque<Result<Frame<Bytes>, BoxError>>,
    unread: Option<UnsyncBoxBody<Bytes, BoxError>>,
}

/// Why a body was not read to its end.
pub(crate) enum Shortfall {
    TooLarge,
    Broken,
}

impl Body {
    pub(crate) fn wrap<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        Self { unread: Some(body.map_err(Into::into).boxed_unsync()), ..Self::default() }
    }

    pub(crate) fn whole(data: impl Into<Bytes>, trailers: HeaderMap) -> Self {
        let trailers = (!trailers.is_empty()).then(|| Ok(Frame::trailers(trailers)));
        Self { data: data.into().into(), ending: trailers.into_iter().collect(), unread: None }
    }

    /// Reads ahead to the end, unless that is over `limit` bytes away. Nothing is lost however
    /// this ends, even if it is dropped.
    pub(crate) async fn read_ahead(
        &mut self,
        headers: &HeaderMap,
        limit: usize,
    ) -> Result<(), Shortfall> {
        let announced = headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        loop {
            if self.known_bytes().lower() > limit as u64 {
                return Err(Shortfall::TooLarge);
            }
            let Some(unread) = &mut self.unread else {
                // Some servers end a body that was cut off as they end a whole one.
                let is_short =
                    announced.is_some_and(|length: u64| (self.data.len() as u64) < length);
                return if is_short { Err(Shortfall::Broken) } else { Ok(()) };
            };
            match unread.frame().await.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.data.extend_from_slice(&data),
                Some(Ok(Err(trailers))) => self.ending.push_back(Ok(trailers)),
                Some(Err(error)) => {
                    self.ending.push_back(Err(error));
                    self.unread = None;
                    return Err(Shortfall::Broken);
                }
                None => self.unread = None,
            }
        }
    }

    pub(crate) fn data(&self) -> &[u8] {
        &self.data
    }

    pub(crate) fn trailers(&self) -> Option<&HeaderMap> {
        self.ending.iter().flatten().find_map(Frame::trailers_ref)
    }

    fn known_bytes(&self) -> SizeHint {
        let unread = self.unread.as_ref().map_or(SizeHint::with_exact(0), |body| body.size_hint());
        let read = self.data.len() as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(unread.lower().saturating_add(read));
        if let Some(upper) = unread.upper() {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(self.data.split().freeze()))));
        }
        match (self.ending.pop_front(), &mut self.unread) {
            (None, Some(unread)) => Pin::new(unread).poll_frame(context),
            (frame, _) => Poll::Ready(frame),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.ending.is_empty()
            && self.unread.as_ref().is_none_or(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        // Under an exact length, HTTP/1 would drop the trailers, and hide a broken body's error.
        if self.ending.is_empty() { self.known_bytes() } else { SizeHint::new() }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
