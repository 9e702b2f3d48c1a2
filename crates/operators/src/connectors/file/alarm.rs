//! Wakes a source when its file changes, so that it need not look while nothing happens.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub struct Alarm {
    is_set: AtomicBool,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Alarm {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Arc<Alarm> {
        Arc::new(Alarm { is_set: AtomicBool::new(false), wake })
    }

    /// Returns whether the file is known to be as it was when the alarm was set.
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    /// Sets the alarm for the next change to the file or directory at `path`, which must have this inode. It
    /// stays unset where the system cannot tell of every change, as on a network's file system.
    pub fn set(self: &Arc<Alarm>, path: &Path, inode: u64) {
        if !self.is_set.swap(true, Ordering::AcqRel) && system::watch(self, path, inode).is_none() {
            self.is_set.store(false, Ordering::Release);
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{
        collections::HashMap,
        fs::File,
        mem::MaybeUninit,
        os::{
            fd::{AsRawFd, OwnedFd},
            unix::fs::MetadataExt,
        },
        path::Path,
        sync::{Arc, LazyLock, Weak, atomic::Ordering},
    };

    use mio::{Events, Interest, Poll, Token, unix::SourceFd};
    use parking_lot::Mutex;
    use rustix::{
        fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
        io::Errno,
    };

    use super::Alarm;

    /// These file systems change only through this kernel: ext2 to ext4, XFS, Btrfs, F2FS, UBIFS, FAT, tmpfs
    /// and overlayfs. The numbers are those of statfs(2).
    const LOCAL: [u32; 8] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2405_1905, 0x4d44, 0x0102_1994, 0x794c_7630];

    const FILES: Token = Token(0);
    const MOUNTS: Token = Token(1);

    /// One thread serves all of a worker's alarms, since a user may have only so many inotify instances.
    static WATCHER: LazyLock<Option<Arc<Watcher>>> = LazyLock::new(|| {
        let watcher = Arc::new(Watcher {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?,
            mounts: File::open("/proc/self/mountinfo").ok()?,
            alarms: Mutex::default(),
        });
        let (own, poll) = (watcher.clone(), Poll::new().ok()?);
        poll.registry().register(&mut SourceFd(&own.inotify.as_raw_fd()), FILES, Interest::READABLE).ok()?;
        poll.registry().register(&mut SourceFd(&own.mounts.as_raw_fd()), MOUNTS, Interest::PRIORITY).ok()?;
        std::thread::Builder::new().name("files".into()).spawn(move || own.run(poll)).ok().map(|_| watcher)
    });

    struct Watcher {
        inotify: OwnedFd,
        /// A mount can put another file at a path, and inotify does not tell of that.
        mounts: File,
        /// The key is the watch descriptor.
        alarms: Mutex<HashMap<i32, Vec<Weak<Alarm>>>>,
    }

    impl Watcher {
        fn run(&self, mut poll: Poll) {
            let (mut buffer, mut ready) = ([MaybeUninit::uninit(); 1024], Events::with_capacity(2));
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            loop {
                let all = || self.alarms.lock().drain().flat_map(|(_, alarms)| alarms).collect();
                let due: Vec<_> = match events.next() {
                    Ok(event) if !event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                        self.alarms.lock().remove(&event.wd()).unwrap_or_default()
                    }
                    Err(Errno::AGAIN) => match poll.poll(&mut ready, None) {
                        Ok(()) if ready.iter().all(|event| event.token() == FILES) => continue,
                        _ => all(),
                    },
                    _ => all(),
                };
                for alarm in due.iter().filter_map(Weak::upgrade) {
                    alarm.is_set.store(false, Ordering::Release);
                    (alarm.wake)();
                }
            }
        }
    }

    pub fn watch(alarm: &Arc<Alarm>, path: &Path, inode: u64) -> Option<()> {
        LOCAL.contains(&(rustix::fs::statfs(path).ok()?.f_type as u32)).then_some(())?;
        let (watcher, own) = (WATCHER.as_ref()?, Arc::downgrade(alarm));
        let mut alarms = watcher.alarms.lock();
        // Removing a file, or renaming another over it, changes its count of links, which is an attribute.
        let of_file = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let of_directory = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let changes = std::iter::once(of_file | of_directory).chain(std::iter::repeat(WatchFlags::MOVE_SELF));
        for (path, changes) in path.ancestors().filter(|path| path.parent().is_some()).zip(changes) {
            // Another alarm may wait for other changes to the same directory.
            let flags = changes | WatchFlags::MASK_ADD | WatchFlags::ONESHOT;
            let watch = inotify::add_watch(&watcher.inotify, path, flags).ok()?;
            let waiting = alarms.entry(watch).or_default();
            waiting.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&own));
            waiting.push(own.clone());
        }
        // A symbolic link on the way could be changed unnoticed.
        (path.canonicalize().ok()? == path && path.metadata().ok()?.ino() == inode).then_some(())
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn watch(_: &std::sync::Arc<super::Alarm>, _: &std::path::Path, _: u64) -> Option<()> {
        None
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{fs, io::Write, os::unix::fs::MetadataExt, sync::mpsc, time::Duration};

    use super::*;

    #[test]
    fn it_goes_off_for_each_way_in_which_a_name_gets_other_contents() {
        let changes: [fn(&Path) -> std::io::Result<()>; 6] = [
            |file| fs::File::options().append(true).open(file)?.write_all(b"more"),
            |file| fs::write(file, ""),
            |file| fs::remove_file(file),
            |file| fs::rename(file, file.with_extension("1")),
            |file| {
                fs::write(file.with_extension("new"), "")
                    .and_then(|()| fs::rename(file.with_extension("new"), file))
            },
            |file| fs::rename(file.parent().unwrap(), file.parent().unwrap().with_extension("old")),
        ];
        for change in changes {
            let directory = tempfile::tempdir_in("/dev/shm").unwrap();
            let path = directory.path().canonicalize().unwrap().join("logs/in");
            fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, "row")).unwrap();
            let (file, (wake, woken)) = (fs::File::open(&path).unwrap(), mpsc::channel());
            let alarm = Alarm::new(Arc::new(move || _ = wake.send(())));
            alarm.set(&path, file.metadata().unwrap().ino() + 1);
            assert!(!alarm.is_set());
            alarm.set(&path, file.metadata().unwrap().ino());
            fs::write(path.with_extension("beside"), "row").unwrap();
            assert!(alarm.is_set());
            change(&path).unwrap();
            woken.recv_timeout(Duration::from_secs(60)).unwrap();
            assert!(!alarm.is_set());
        }
    }
}
