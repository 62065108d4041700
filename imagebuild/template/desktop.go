package template

import "context"

// desktopPackages are what E2B's desktop SDKs run, and some programs to run it for.
var desktopPackages = []string{
	"xvfb", "x11-utils", "x11-xserver-utils", "xauth", "xdotool", "scrot", "xdg-utils", "libgtk-3-bin", "dbus-x11",
	"xfce4-session", "xfwm4", "xfdesktop4", "xfce4-panel", "xfce4-appfinder", "xfce4-terminal", "thunar", "mousepad",
	"adwaita-icon-theme", "librsvg2-common", "fonts-dejavu-core", "fonts-liberation", "fonts-noto-color-emoji",
	"x11vnc", "novnc", "net-tools", "chromium", "chromium-sandbox", "firefox-esr",
}

// DesktopImage is BaseImage with Xfce, Chromium, Firefox and noVNC. E2B's desktop SDKs start
// the display themselves.
func DesktopImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	image := base.with("desktop", desktopPackages...)
	image.setup = append(image.setup, "ln -s /usr/share/novnc /opt/noVNC")
	image.config.Env = append(image.config.Env, "DISPLAY=:0")
	// Nobody is there to answer a first run's questions.
	image.files = append(image.files, addedFile{"etc/chromium.d/kiln", 0o644, `export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-first-run --password-store=basic"` + "\n"})
	return image.reference(ctx, o)
}
