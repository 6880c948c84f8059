// Keeps a live page up to date. A page that was opened from a disk may not fetch files, not even itself. So it loads
// its own address in a hidden frame, where this script only hands over the content.

const FRAME_PARAMETER = "tensorkeep-version";

function versionOfThisPage() {
  const { written, goodFor, refresh } = document.getElementById("age").dataset;
  return {
    written: Number(written),
    goodFor: Number(goodFor),
    refresh: Number(refresh),
    title: document.title,
    above: document.getElementById("above").innerHTML,
    below: document.getElementById("below").innerHTML,
    data: document.getElementById("data").textContent,
  };
}

function isInFrameOfLivePage() {
  return window.parent !== window && new URLSearchParams(location.search).has(FRAME_PARAMETER);
}

/** Another site that frames the page gets nothing. No site can frame a file, which has no origin to name. */
function handOver() {
  window.parent.postMessage(versionOfThisPage(), location.protocol === "file:" ? "*" : location.origin);
}

function spelledDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

class Follower {
  constructor(version, onVersion) {
    Object.assign(this, { version, onVersion, frame: null, lastHeard: Date.now() / 1000 });
    // By this machine's clock, once a new version has been seen to come. The writer's clock may differ.
    this.lastUpdate = version.written;
    this.showAge();
    if (!version.refresh) return;
    this.pause = 1000 * version.refresh;
    window.addEventListener("message", (event) => this.receive(event));
    setInterval(() => this.showAge(), 1000);
    setTimeout(() => this.ask(), this.pause);
  }

  ask() {
    if (document.hidden) {
      document.addEventListener("visibilitychange", () => this.ask(), { once: true });
      return;
    }
    const address = new URL(location.href);
    address.hash = "";
    address.searchParams.set(FRAME_PARAMETER, Date.now());
    const asked = performance.now();
    this.frame?.remove();
    this.frame = addElement(document.body, "iframe", { hidden: true, src: address.href });
    // It loads even if the file or the server is gone, with an error in place of the page.
    this.frame.onload = () => setTimeout(() => this.ask(), Math.max(this.pause, 4 * (performance.now() - asked)));
  }

  receive({ source, data }) {
    if (source !== this.frame?.contentWindow) return;
    const now = Date.now() / 1000;
    // After a time in the background, the version that comes may itself be old.
    const wasFollowing = now - this.lastHeard < data.goodFor;
    this.lastHeard = now;
    if (data.written === this.version.written) return;
    this.onVersion(data, this.version);
    this.version = data;
    this.lastUpdate = wasFollowing ? now : data.written;
    this.showAge();
  }

  showAge() {
    const { written, goodFor } = this.version;
    const age = Math.max(Date.now() / 1000 - this.lastUpdate, 0);
    const isStale = goodFor > 0 && age > goodFor;
    const time = new Date(1000 * written).toLocaleString();
    let said = `Written ${time}. It does not update itself.`;
    if (goodFor > 0) said = `Live: updated ${spelledDuration(age)} ago, at ${time}.`;
    if (isStale) {
      said = `Not updated for ${spelledDuration(age)}, since ${time}. `;
      said += "“report --watch” has stopped, or is still reading a large save.";
    }
    Object.assign(document.getElementById("age"), { textContent: said, className: isStale ? "alert" : "" });
    document.title = `${isStale ? "(stale) " : ""}${this.version.title}`;
  }
}
