// Checks of the whole page as it is drawn now. Each returns what is wrong with it, in words.
({
  phone() {
    const FINGER = 44;
    const SLACK = 0.5;
    const describe = (element) =>
      `<${element.tagName} class="${element.getAttribute("class") ?? ""}"> ${element.textContent.slice(0, 40)}`;
    const width = document.documentElement.clientWidth;
    const faults = document.documentElement.scrollWidth > width ? ["the page scrolls sideways"] : [];
    for (const element of document.body.querySelectorAll("*")) {
      if (!element.checkVisibility({ visibilityProperty: true })) continue;
      const box = element.getBoundingClientRect();
      const isControl = element.matches("a[href], button, input, summary, [role=option]");
      if (isControl && Math.min(box.width, box.height) < FINGER - SLACK) {
        faults.push(`too small at ${box.width} by ${box.height}: ${describe(element)}`);
      }
      // Bars and lines are clipped on purpose, so only what has words counts.
      if (element.textContent.trim() === "" || box.width === 0) continue;
      if (box.left < -SLACK || box.right > width + SLACK) faults.push(`off the screen: ${describe(element)}`);
      if (element instanceof SVGElement) continue;
      const { overflowY, display } = getComputedStyle(element);
      // A chart's labels and marks may reach into its card's padding.
      const isTooWide =
        display !== "inline" && element.scrollWidth > element.clientWidth + 1 && !element.matches(".plot");
      const isTooTall = overflowY === "hidden" && element.scrollHeight > element.clientHeight + 1;
      if (isTooWide || isTooTall) faults.push(`cut off: ${describe(element)}`);
    }
    return faults;
  },

  contrast() {
    const LEAST = 4.5;
    const TONES = ["good", "warn", "bad", "info", "move", "quiet"];
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    // The canvas reads every notation of a colour, and blends as the page does.
    const luminance = (layers) => {
      for (const [colour, opacity = 1] of layers) {
        Object.assign(canvas, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
      }
      const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
        .map((byte) => byte / 255)
        .map((share) => (share <= 0.04045 ? share / 12.92 : ((share + 0.055) / 1.055) ** 2.4));
      return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
    };
    const ratio = (element) => {
      const styles = [];
      for (let own = element; own; own = own.parentElement) styles.unshift(getComputedStyle(own));
      const ground = styles.map((style) => [style.backgroundColor]);
      let ink = styles.at(-1).color;
      if (element instanceof SVGElement) {
        ground.push([getComputedStyle(element.querySelector("rect")).fill]);
        ink = getComputedStyle(element.querySelector("text")).fill;
      }
      const opacity = styles.reduce((product, style) => product * style.opacity, 1);
      const both = [luminance(ground), luminance([...ground, [ink, opacity]])];
      return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
    };

    const faults = [];
    const check = (element) => {
      const found = ratio(element);
      if (found < LEAST)
        faults.push(`${found.toFixed(2)} for ${element.getAttribute("class")}: ${element.textContent}`);
    };
    const all = document.querySelectorAll(".badge, .named .cell, .count, .tag, .pill");
    const badges = [...all].filter((badge) => badge.checkVisibility({ visibilityProperty: true }));
    for (const badge of badges) {
      check(badge);
      if (!badge.matches(".badge, .cell")) continue;
      // No page has every state at once, so each tone is tried in each place.
      const { className } = badge;
      for (const tone of TONES) {
        badge.className = `${badge.classList[0]} ${tone}`;
        check(badge);
      }
      badge.className = className;
    }
    return badges.length > 0 ? faults : ["there is no badge to check"];
  },
});
